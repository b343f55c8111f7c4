#include "job/key_types.h"

#include <algorithm>

#include "core/file.h"

namespace strata::job::key_types {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLongestPath = 4095;

bool is_path(const Setting& value) {
  return !value.text.empty() && value.text.size() <= kLongestPath &&
         value.text.find('\0') == std::string::npos;
}

Setting print_path(const fs::path& path) {
  return path.empty() ? Setting{} : Setting::quoted(absolute_path(path));
}

Format<double> real(std::string accepts, bool (*is_allowed)(double)) {
  const auto parse = [is_allowed](const Setting& value, const PathRules& /*paths*/) {
    const std::optional<double> number = parse_real(value.text);
    return number && is_allowed(*number) ? number : std::nullopt;
  };
  return {std::move(accepts), parse, [](const double& value) { return Setting::bare(print_real(value)); }};
}

// A blend of one source is that source, whatever its weight.
const Setting* only_source(const Setting& blend) {
  if (blend.items.size() != 1) return nullptr;
  const Setting& source = blend.items.front();
  if (source.kind != Setting::Kind::map) return &source;
  const Setting* weight = source.find("weight");
  if (source.items.size() != (weight != nullptr ? 2 : 1)) return nullptr;
  return weight == nullptr || parse_real(weight->text).value_or(0) > 0 ? source.find("path") : nullptr;
}

std::optional<std::string> parse_source(const Setting& value, const PathRules& paths) {
  if (!is_path(value)) return std::nullopt;
  fs::path local = paths.resolve(value.text);
  if (path_exists(local) && local != "bytes") return local;
  if (!has_hub_id_form(value.text)) return absolute_path(local);
  if (path_exists(value.text)) {
    throw InputError(
        "{}: {} is in the working directory, but a path in a job file starts at that file, and {} does not "
        "exist. Write {}.",
        value.origin, quote(value.text), quote(local.string()), quote(absolute_path(value.text).string()));
  }
  return value.text;
}

Setting print_source(const std::string& source) {
  return has_hub_id_form(source) && !path_exists(source) ? Setting::quoted(source) : print_path(source);
}

}  // namespace

std::string suggest(std::string_view word, const std::vector<std::string>& names) {
  const std::string near = nearest_word(word, names);
  return near.empty() ? fmt::format("Use {}.", list_of(names)) : fmt::format("Did you mean {}?", near);
}

void check_not_repeated(const Setting& map, const Setting& member, std::string_view key) {
  if (map.find(member.name) != &member) refuse(member, "{}.{} is given twice. Keep one.", key, member.name);
}

Format<int64_t> whole(int64_t least, int64_t most) {
  const auto parse = [least, most](const Setting& value, const PathRules& /*paths*/) {
    const std::optional<int64_t> number = parse_whole(value.text);
    return number && *number >= least && *number <= most ? number : std::nullopt;
  };
  return {most == std::numeric_limits<int64_t>::max()
              ? fmt::format("a whole number, {} or more", least)
              : fmt::format("a whole number from {} to {}", least, most),
          parse, [](const int64_t& value) { return Setting::bare(std::to_string(value)); }};
}

Format<int64_t> whole_or_off(int64_t least, int64_t most) {
  Format<int64_t> format = whole(least, most);
  format.parse = [least, parse = format.parse](const Setting& value, const PathRules& paths) {
    return means_off(value) && !parse_real(value.text) ? least : parse(value, paths);
  };
  return format;
}

Format<double> share() {
  return real("a number from 0 to 1", [](double value) { return value >= 0 && value <= 1; });
}

Format<double> non_negative() {
  return real("a number, 0 or more", [](double value) { return value >= 0; });
}

Format<double> positive() {
  return real("a number above 0", [](double value) { return value > 0; });
}

Format<double> positive_in_fp32() {
  return real("a number, 1e-37 or more", [](double value) { return value >= 1e-37; });
}

Format<std::array<double, 2>> two_fractions() {
  using Pair = std::array<double, 2>;
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) -> std::optional<Pair> {
    if (value.kind != Setting::Kind::list || value.items.size() != 2) return std::nullopt;
    Pair pair{};
    for (size_t i = 0; i < pair.size(); ++i) {
      pair[i] = parse_real(value.items[i].text).value_or(-1);
      if (pair[i] < 0 || pair[i] >= 1) return std::nullopt;
    }
    return pair;
  };
  return {"a list of two numbers, each 0 or more and below 1", parse, [](const Pair& pair) {
            return from_json(Json::Array{pair[0], pair[1]});
          }};
}

Format<int64_t> size() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) {
    const std::optional<int64_t> bytes = parse_bytes(value.text);
    return bytes.value_or(0) > 0 ? bytes : std::nullopt;
  };
  return {"a size such as 4GiB or 500MB", parse,
          [](const int64_t& bytes) { return Setting::bare(print_bytes(bytes)); }};
}

Format<double> time_or_off() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) {
    const std::optional<double> seconds =
        value.kind == Setting::Kind::scalar && means_off(value) ? 0 : parse_seconds(value.text);
    return seconds >= 0 ? seconds : std::nullopt;
  };
  return {"a time such as 90s or 10m, or off", parse, [](const double& seconds) {
            return Setting::bare(seconds == 0 ? "off" : fmt::format("{}s", seconds));
          }};
}

Format<bool> flag() {
  return {"true or false",
          [](const Setting& value, const PathRules& /*paths*/) { return parse_flag(value.text); },
          [](const bool& value) { return from_json(value); }};
}

Format<DType> float_type() {
  return choice<DType>({{"fp32", DType::f32}, {"bf16", DType::bf16}});
}

Format<fs::path> folder() {
  const auto parse = [](const Setting& value, const PathRules& paths) -> std::optional<fs::path> {
    if (!is_path(value)) return std::nullopt;
    return paths.resolve(value.text);
  };
  return {"a folder", parse, print_path};
}

Format<std::vector<fs::path>> folders() {
  const auto parse = [](const Setting& value,
                        const PathRules& paths) -> std::optional<std::vector<fs::path>> {
    std::vector<fs::path> all;
    if (!value.is_quoted && means_off(value)) return all;
    for (const Setting& item : value.as_list()) {
      const bool lacks_brackets =
          value.kind != Setting::Kind::list && item.text.find(',') != std::string::npos;
      if (!is_path(item) || lacks_brackets) return std::nullopt;
      const fs::path path = paths.resolve(item.text);
      const auto is_same = [&](const fs::path& other) {
        return absolute_path(other / "") == absolute_path(path / "");
      };
      if (std::ranges::none_of(all, is_same)) all.push_back(path);
    }
    return all;
  };
  const auto print = [](const std::vector<fs::path>& all) {
    Setting list = {.kind = Setting::Kind::list};
    for (const fs::path& path : all) list.items.push_back(print_path(path));
    return list;
  };
  return {"a list of folders, such as [a, b]", parse, print};
}

Format<std::string> data_files() {
  const auto parse = [](const Setting& value, const PathRules& paths) -> std::optional<std::string> {
    const Setting* source = value.kind == Setting::Kind::list ? only_source(value) : &value;
    if (source == nullptr || !is_path(*source)) return std::nullopt;
    return paths.resolve_glob(source->text);
  };
  const auto print = [](const std::string& files) {
    return files.empty() ? Setting{}
                         : Setting::quoted(PathRules{.base = fs::current_path()}.resolve_glob(files));
  };
  return {"one file, folder or glob", parse, print};
}

Format<std::string> model_source() {
  return {"a folder or a Hub id", parse_source, print_source};
}

Format<std::string> tokenizer_source() {
  const auto parse = [](const Setting& value, const PathRules& paths) {
    return value.text == "bytes" ? value.text : parse_source(value, paths);
  };
  const auto print = [](const std::string& source) {
    return source == "bytes" ? Setting::bare(source) : print_source(source);
  };
  return {"bytes, a tokenizer.json, a folder or a Hub id", parse, print};
}

KeyType model_config() {
  const auto reset = [](Job& job) {
    job.model.config = {};
    job.model.config_path.clear();
  };
  const auto read = [reset](const Setting& value, const PathRules& paths, Job& job) {
    reset(job);
    if (value.kind == Setting::Kind::map) job.model.config = to_json(value);
    if (is_path(value)) job.model.config_path = paths.resolve(value.text);
    return value.kind == Setting::Kind::map || is_path(value);
  };
  const auto write = [](const Job& job) {
    return job.model.config.is_null() ? print_path(job.model.config_path) : from_json(job.model.config);
  };
  return {.accepts = "a config.json, or its keys inline",
          .read = read,
          .write = write,
          .reset = reset,
          .has_members = true};
}

bool means_off(const Setting& value) {
  if (value.kind != Setting::Kind::scalar) return value.is_empty();
  const std::string word = to_lower(value.text);
  return word.empty() || word == "none" || word == "never" || parse_flag(word) == false ||
         parse_real(word) == 0.0 || parse_seconds(word) == 0.0;
}

}  // namespace strata::job::key_types
