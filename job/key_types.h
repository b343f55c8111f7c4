#pragma once

// The parts from which the table of job keys is put together.

#include <chrono>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "job/keys.h"
#include "job/scalars.h"

namespace strata::job::key_types {

constexpr int64_t kMostRanks = int64_t{1} << 16;
constexpr int64_t kMostSequences = int64_t{1} << 24;  // and tokens in one

// Turns text into a T and back.
template <typename T>
struct Format {
  std::string accepts;
  std::function<std::optional<T>(const Setting&, const PathRules&)> parse;
  std::function<Setting(const T&)> print;
  bool has_members = false;  // as in KeyType
};

Format<int64_t> whole(int64_t least, int64_t most = std::numeric_limits<int64_t>::max());
Format<int64_t> whole_or_off(int64_t least, int64_t most);  // off, false and none mean the least
Format<double> non_negative();
Format<double> positive();
Format<double> share();             // from 0 to 1
Format<double> positive_in_fp32();  // for a divisor, which must not round to 0
Format<std::array<double, 2>> two_fractions();
Format<int64_t> size();
Format<double> time_or_off();  // seconds; 0 for off
Format<bool> flag();
Format<DType> float_type();
Format<std::filesystem::path> folder();
Format<std::vector<std::filesystem::path>> folders();  // a list, or one
Format<std::string> data_files();
Format<std::string> model_source();
Format<std::string> tokenizer_source();
KeyType model_config();

// In data_keys.cpp.
KeyType training_data();
KeyType held_out_data();
Format<std::vector<Job::Data::Phase>> phase_list();
KeyType batch_ramp();
Format<Renaming> column_names();
Format<Renaming> role_names();
Format<Json::Object> template_variables();
Format<std::string> template_file();
Format<std::chrono::year_month_day> date();
Format<std::string> text_encoding();
Format<double> fraction_or_off();

// In tuning_keys.cpp.
Format<std::vector<std::string>> name_patterns();
KeyType lora();

// In stages_key.cpp. A fault inside a stage is an InputError that names the member.
Format<std::vector<Job::Stage>> stage_list();

// In expert_order_key.cpp. A list that is no permutation is an InputError that names it.
Format<std::vector<std::vector<int32_t>>> expert_orders();

// In rope_scaling_key.cpp. An unknown member is an InputError that names it.
Format<Json::Object> rope_scaling();

// In checkpoint_keys.cpp.
Format<Job::Interval> interval();
Format<double> factor_or_off();
Format<Job::Checkpoint::Resume> resume_choice();
Format<std::filesystem::path> folder_or_off();
Format<std::vector<std::string>> allowed_changes();

// For a word that is none of `names`: "Did you mean b?", or else "Use a, b or c."
std::string suggest(std::string_view word, const std::vector<std::string>& names);

// Throws an InputError that starts with the value's origin, if it has one.
template <typename... Args>
[[noreturn]] void refuse(const Setting& value, fmt::format_string<Args...> cause, Args&&... args) {
  throw InputError("{}{}{}", value.origin, value.origin.empty() ? "" : ": ",
                   fmt::format(cause, std::forward<Args>(args)...));
}

// Refuses a member that repeats an earlier one of `map`, the value of `key`.
void check_not_repeated(const Setting& map, const Setting& member, std::string_view key);

// Parses a value or refuses it. `name` is its whole name, such as "parallel.stages[0].layers".
template <typename T>
T read_value(const Setting& value, std::string_view name, const Format<T>& format,
             const PathRules& paths = {}) {
  if (const std::optional<T> parsed = format.parse(value, paths)) return *parsed;
  refuse(value, "{} is {}, but it takes {}.", name, describe(value), format.accepts);
}

template <typename T>
Format<T> choice(const std::vector<std::pair<std::string_view, T>>& options) {
  std::vector<std::string_view> names;
  names.reserve(options.size());
  for (const auto& option : options) names.push_back(option.first);
  const auto parse = [options](const Setting& value, const PathRules& /*paths*/) -> std::optional<T> {
    for (const auto& [name, meaning] : options) {
      if (to_lower(value.text) == name) return meaning;
    }
    return std::nullopt;
  };
  const auto print = [options](const T& value) {
    for (const auto& [name, meaning] : options) {
      if (meaning == value) return Setting::bare(std::string(name));
    }
    return Setting::bare("unsupported");
  };
  return {list_of(names), parse, print};
}

// A member of Job.
template <typename T>
struct Field {
  T& (*in)(Job&);
  const T& (*of)(const Job&);
};

// A key whose default is the one in job.h.
template <typename T>
KeyType plain(Field<T> field, const Format<T>& format) {
  const auto read = [field, parse = format.parse](const Setting& value, const PathRules& paths, Job& job) {
    std::optional<T> parsed = parse(value, paths);
    if (parsed) field.in(job) = std::move(*parsed);
    return parsed.has_value();
  };
  return {.accepts = format.accepts,
          .read = read,
          .write = [field, print = format.print](const Job& job) { return print(field.of(job)); },
          .reset = [field](Job& job) { field.in(job) = field.of(Job{}); },
          .has_members = format.has_members};
}

// A key that may be left out, and is then written as `absent`.
template <typename T>
KeyType optional(Field<std::optional<T>> field, const Format<T>& format, const Setting& absent = {}) {
  const auto read = [field, parse = format.parse](const Setting& value, const PathRules& paths, Job& job) {
    field.in(job) = parse(value, paths);
    return field.of(job).has_value();
  };
  const auto write = [field, absent, print = format.print](const Job& job) {
    return field.of(job) ? print(*field.of(job)) : absent;
  };
  return {.accepts = format.accepts, .read = read, .write = write, .reset = [field](Job& job) {
            field.in(job).reset();
          }};
}

template <typename T>
KeyType automatic(Field<Auto<T>> field, const Format<T>& format) {
  return optional(field, format, Setting::bare("auto"));
}

// Null, an empty list or map, false, off, none, never, or zero in any unit.
bool means_off(const Setting& value);

}  // namespace strata::job::key_types
