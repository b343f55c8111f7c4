// The values of the `checkpoint` and `recovery` sections.

#include <fmt/core.h>

#include <algorithm>

#include "core/text.h"
#include "job/key_types.h"
#include "job/run_point.h"

namespace strata::job::key_types {
namespace {

namespace fs = std::filesystem;

// A folder named "off" can be quoted.
bool is_off(const Setting& value) {
  return (!value.is_quoted || value.text.empty()) && means_off(value);
}

}  // namespace

Format<Job::Interval> interval() {
  const auto parse = [](const Setting& value, const PathRules& paths) -> std::optional<Job::Interval> {
    if (value.kind != Setting::Kind::scalar) return std::nullopt;
    if (means_off(value)) return Job::Interval{};
    const Job::Interval parsed = {run_point().parse(value, paths).value_or(0),
                                  parse_seconds(value.text).value_or(0)};
    return parsed.is_on() ? std::optional(parsed) : std::nullopt;
  };
  const auto print = [](const Job::Interval& value) {
    if (value.seconds == 0) return run_point().print(value.progress);
    const auto minutes = static_cast<int64_t>(std::min(value.seconds, 1e15) / 60);
    return Setting::bare(static_cast<double>(minutes) * 60 == value.seconds
                             ? fmt::format("{}m", minutes)
                             : fmt::format("{}s", value.seconds));
  };
  return {"a time such as 30m, steps, or 3%, 1e9 tokens, 0.5 epochs", parse, print};
}

Format<double> factor_or_off() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) -> std::optional<double> {
    if (value.kind != Setting::Kind::scalar) return std::nullopt;
    if (means_off(value)) return 0;
    const double factor = parse_real(value.text).value_or(0);
    return factor > 1 && factor <= 1e6 ? std::optional(factor) : std::nullopt;
  };
  return {"a number above 1, or 0", parse, non_negative().print};
}

Format<Job::Checkpoint::Resume> resume_choice() {
  using Resume = Job::Checkpoint::Resume;
  const auto parse = [](const Setting& value, const PathRules& paths) -> std::optional<Resume> {
    if (value.kind != Setting::Kind::scalar) return std::nullopt;
    if (is_off(value) || value.text == "never") return Resume{.never = true};
    if (!value.is_quoted && parse_flag(value.text)) return Resume{};
    const std::optional<fs::path> from = folder().parse(value, paths);
    return from ? std::optional(Resume{.from = *from}) : std::nullopt;
  };
  const auto print = [](const Resume& value) {
    return value.from.empty() ? Setting::bare(value.never ? "never" : "auto") : folder().print(value.from);
  };
  return {"never, a checkpoint or a run folder", parse, print};
}

Format<fs::path> folder_or_off() {
  Format<fs::path> format = folder();
  format.parse = [parse = format.parse](const Setting& value, const PathRules& paths) {
    return is_off(value) ? fs::path() : parse(value, paths);
  };
  return format;
}

Format<std::vector<std::string>> allowed_changes() {
  using Names = std::vector<std::string>;
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) -> std::optional<Names> {
    Names all = {"model", "tokenizer", "data"};
    if (means_off(value)) return Names();
    if (parse_flag(value.text)) return all;
    Names names;
    for (const Setting& item : value.as_list()) {
      names.push_back(to_lower(item.text));
      if (std::ranges::count(all, names.back()) == 0) return std::nullopt;
    }
    return names;
  };
  const auto print = [](const Names& names) {
    Setting list = {.kind = Setting::Kind::list};
    for (const std::string& name : names) list.items.push_back(Setting::bare(name));
    return list;
  };
  return {"a list of model, tokenizer and data", parse, print};
}

}  // namespace strata::job::key_types
