// The values of the `data` section that are more than a scalar.

#include "job/data_keys.h"

#include <algorithm>
#include <span>
#include <sstream>

#include "core/text.h"
#include "core/text_decoder.h"

namespace strata::job::key_types {
namespace {

using Names = std::span<const std::string_view>;
using Source = Job::Data::Source;

constexpr size_t kMostSources = 1024;

void check_members(const Setting& map, const std::string& key, Names names) {
  for (const Setting& member : map.items) {
    if (std::ranges::find(names, member.name) == names.end()) {
      const std::string near = nearest_word(member.name, {names.begin(), names.end()});
      refuse(member, "{} has no key {}. {}", key, quote(member.name),
             near.empty() ? fmt::format("Strata's name comes first: {}.", list_of(names))
                          : fmt::format("Did you mean {}?", near));
    }
    check_not_repeated(map, member, key);
  }
}

std::vector<std::string_view> column_keys() {
  std::vector<std::string_view> keys(kColumnNames.begin(), kColumnNames.end());
  keys.push_back(kIgnoreKey);
  return keys;
}

std::string read_ignored(const Setting& value, const std::string& key) {
  std::string lines;
  for (const Setting& item : value.as_list()) {
    if (item.text.empty() || item.text.find('\n') != std::string::npos)
      refuse(value, "{}.{} has {}, but it takes the names of fields.", key, kIgnoreKey, describe(item));
    lines += item.text + '\n';
  }
  return lines;
}

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

Renaming read_renaming(const Setting& map, const std::string& key, Names names) {
  if (map.kind != Setting::Kind::map && !map.is_empty())
    refuse(map, "{} is {}, but it takes names as in {{{}: NAME}}.", key, describe(map), names.front());
  check_members(map, key, names);
  const auto is_of_message = [](std::string_view name) { return name == "role" || name == "content"; };
  Renaming renaming;
  for (const Setting& member : map.items) {
    if (member.kind == Setting::Kind::null) continue;
    if (member.name == kIgnoreKey) {
      if (std::string lines = read_ignored(member, key); !lines.empty())
        renaming[member.name] = std::move(lines);
      continue;
    }
    if (member.text.empty())
      refuse(member, "{}.{} is {}, but it takes one name.", key, member.name, describe(member));
    for (const auto& [own, theirs] : renaming) {
      if (is_same_name(theirs, member.text) && is_of_message(own) == is_of_message(member.name))
        refuse(member, "{} gives {} as both {} and {}. Keep one.", key, quote(theirs), own, member.name);
    }
    renaming[member.name] = member.text;
  }
  return renaming;
}

Json to_json(const Renaming& renaming) {
  Json names = Json::Object(renaming.begin(), renaming.end());
  if (const auto ignored = renaming.find(kIgnoreKey); ignored != renaming.end()) {
    const std::vector<std::string> fields = lines_of(ignored->second);
    names.set(kIgnoreKey, Json::Array(fields.begin(), fields.end()));
  }
  return names;
}

Format<Renaming> renaming_of(const std::string& key, const std::vector<std::string_view>& names,
                             std::string accepts) {
  const auto parse = [key, names](const Setting& value, const PathRules& /*paths*/) {
    return read_renaming(value, key, names);
  };
  const auto print = [](const Renaming& renaming) { return from_json(to_json(renaming)); };
  return {.accepts = std::move(accepts), .parse = parse, .print = print, .has_members = true};
}

Source read_source(const Setting& list, const Setting& item, const std::string& key, const PathRules& paths) {
  constexpr std::string_view kMembers[] = {"path", "weight", "columns", "encoding"};
  const bool is_map = item.kind == Setting::Kind::map;
  if (is_map) check_members(item, key, kMembers);
  const Setting* path = is_map ? item.find("path") : &item;
  const std::optional<std::string> files = path != nullptr ? data_files().parse(*path, paths) : std::nullopt;
  if (!files)
    refuse(item.origin.empty() ? list : item, "{} is {}, but it needs a path: a file, a folder or a glob.",
           key, describe(item));
  Source source{*files};
  if (const Setting* weight = item.find("weight"); weight != nullptr && !weight->is_auto())
    source.weight = read_value(*weight, key + ".weight", non_negative());
  if (const Setting* columns = item.find("columns"))
    source.columns = read_renaming(*columns, key + ".columns", column_keys());
  if (const Setting* encoding = item.find("encoding"); encoding != nullptr && !encoding->is_auto())
    source.encoding = read_value(*encoding, key + ".encoding", text_encoding());
  return source;
}

}  // namespace

KeyType training_data() {
  const auto reset = [](Job& job) {
    job.data.train.clear();
    job.data.train_sources.clear();
  };
  const auto read = [reset](const Setting& value, const PathRules& paths, Job& job) {
    reset(job);
    if (value.items.size() > kMostSources) return false;
    std::vector<Source>& sources = job.data.train_sources;
    for (const Setting& item : value.as_list())
      sources.push_back(read_source(value, item, fmt::format("data.train[{}]", sources.size()), paths));
    if (sources.size() == 1 && sources[0].columns.empty() && sources[0].encoding.empty() &&
        sources[0].weight != 0)
      job.data.train = std::exchange(sources, {})[0].path;
    return true;
  };
  const auto write = [](const Job& job) {
    if (job.data.train_sources.empty()) return data_files().print(job.data.train);
    Json::Array list;
    for (const Source& source : job.data.train_sources) {
      Json& item = list.emplace_back(Json::Object{{"path", data_files().print(source.path).text}});
      if (source.weight) item.set("weight", *source.weight);
      if (!source.columns.empty()) item.set("columns", to_json(source.columns));
      if (!source.encoding.empty()) item.set("encoding", source.encoding);
    }
    return from_json(list);
  };
  return {fmt::format("a file, folder or glob, or a list of up to {} {{path, weight, columns, encoding}}",
                      kMostSources),
          read, write, reset};
}

Format<Renaming> column_names() {
  return renaming_of("data.columns", column_keys(), "names, as in {prompt: question, completion: answer}");
}

Format<Renaming> role_names() {
  return renaming_of("data.roles", {kRoleNames.begin(), kRoleNames.end()},
                     "names, as in {user: customer, assistant: agent}");
}

Format<Json::Object> template_variables() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) -> std::optional<Json::Object> {
    if (value.kind != Setting::Kind::map) return std::nullopt;
    for (const char* name : {"messages", "tools", "add_generation_prompt"}) {
      if (value.find(name) != nullptr)
        refuse(value, "data.template_variables cannot set {}, which each row decides.", name);
    }
    return *job::to_json(value).object();
  };
  return {.accepts = "values by name, as in {enable_thinking: false}",
          .parse = parse,
          .print = from_json,
          .has_members = true};
}

Format<std::string> template_file() {
  const auto parse = [](const Setting& value, const PathRules& paths) -> std::optional<std::string> {
    if (value.kind == Setting::Kind::scalar && means_off(value)) return "none";
    const std::optional<std::filesystem::path> path = folder().parse(value, paths);
    return path ? std::optional<std::string>(absolute_path(*path)) : std::nullopt;
  };
  const auto print = [](const std::string& file) {
    return file == "none" ? Setting::bare(file) : folder().print(file);
  };
  return {"a Jinja file, or none", parse, print};
}

Format<std::chrono::year_month_day> date() {
  using namespace std::chrono;
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) -> std::optional<year_month_day> {
    std::string digits = value.text;
    if (digits.size() != 10 || digits[4] != '-' || digits[7] != '-') return std::nullopt;
    std::erase(digits, '-');
    if (digits.size() != 8 || digits.find_first_not_of("0123456789") != std::string::npos)
      return std::nullopt;
    const int number = std::stoi(digits);
    const year_month_day day = year(number / 10000) / (number / 100 % 100) / (number % 100);
    return day.ok() ? std::optional(day) : std::nullopt;
  };
  return {"a date such as 2025-01-31", parse, [](const year_month_day& day) {
            return Setting::bare(fmt::format("{:04}-{:02}-{:02}", int(day.year()), unsigned(day.month()),
                                             unsigned(day.day())));
          }};
}

Format<std::string> text_encoding() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) {
    return TextDecoder::knows(value.text) ? std::optional(value.text) : std::nullopt;
  };
  return {"a name that iconv knows, such as WINDOWS-1252 or CP932", parse, Setting::bare};
}

Format<double> fraction_or_off() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) {
    const double number = means_off(value) ? 0 : parse_real(value.text).value_or(-1);
    return number >= 0 && number < 1 ? std::optional(number) : std::nullopt;
  };
  return {"a number, 0 or more and below 1", parse, non_negative().print};
}

}  // namespace strata::job::key_types

namespace strata::job {

RowOptions row_options(const Job::Data::Source& source, const Job::Data& data) {
  RowOptions options = {.columns = source.columns.empty() ? data.columns : source.columns,
                        .roles = data.roles,
                        .turns = data.assistant_turns,
                        .encoding = source.encoding.empty() ? data.encoding.value_or("") : source.encoding};
  if (const auto ignored = options.columns.find(kIgnoreKey); ignored != options.columns.end()) {
    options.ignored = key_types::lines_of(ignored->second);
    options.columns.erase(ignored);
  }
  return options;
}

}  // namespace strata::job
