// The values of the `data` section that are more than a scalar.

#include "job/data_keys.h"

#include <algorithm>
#include <cctype>
#include <span>
#include <sstream>

#include "core/text.h"
#include "core/text_decoder.h"
#include "job/run_point.h"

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

Source read_source(const Setting& list, const Setting& item, const std::string& key, const PathRules& paths,
                   std::string_view own_member = "weight") {
  const std::string_view members[] = {"path", own_member, "columns", "encoding"};
  const bool is_map = item.kind == Setting::Kind::map;
  if (is_map) check_members(item, key, members);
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

std::vector<Source> read_sources(const Setting& value, std::string_view key, const PathRules& paths) {
  std::vector<Source> sources;
  for (const Setting& item : value.as_list())
    sources.push_back(read_source(value, item, fmt::format("{}[{}]", key, sources.size()), paths));
  return sources;
}

Json to_json(const Source& source) {
  Json item = Json::Object{{"path", data_files().print(source.path).text}};
  if (source.weight) item.set("weight", *source.weight);
  if (!source.columns.empty()) item.set("columns", to_json(source.columns));
  if (!source.encoding.empty()) item.set("encoding", source.encoding);
  return item;
}

Json to_json(const std::vector<Source>& sources) {
  Json::Array list;
  for (const Source& source : sources) list.push_back(to_json(source));
  return list;
}

// A set without a name is called after its file.
Job::Data::HeldOut read_held_out(const Setting& list, const Setting& item, const std::string& key,
                                 const PathRules& paths) {
  Job::Data::HeldOut set = {.source = read_source(list, item, key, paths, "name")};
  const Setting* name = item.find("name");
  const std::filesystem::path path = std::filesystem::path(set.source.path) / "";
  set.name = name != nullptr ? name->text : path.parent_path().stem().string();
  constexpr size_t kLongestName = 64;
  const auto is_plain = [](unsigned char c) {
    return c >= 0x80 || std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
  };
  if (set.name.empty() || set.name.size() > kLongestName || !std::ranges::all_of(set.name, is_plain)) {
    refuse(item.origin.empty() ? list : item,
           "{} would be named {}. Give it a name of up to {} letters, digits, '_', '-' and '.'.", key,
           quote(set.name), kLongestName);
  }
  return set;
}

RunPoint read_point(const Setting& map, std::string_view member, const std::string& key) {
  const Setting* value = map.find(member);
  const RunPoint point =
      value != nullptr ? read_value(*value, fmt::format("{}.{}", key, member), run_point()) : RunPoint();
  if (point.is_zero())
    refuse(map, "{} needs {}: a point after the start of the run, such as 90% or 1e9 tokens.", key, member);
  return point;
}

Job::Data::Phase read_phase(const Setting& map, const std::string& key, const PathRules& paths) {
  constexpr std::string_view kMembers[] = {"from", "train", "sequence_length", "global_batch", "micro_batch"};
  check_members(map, key, kMembers);
  const auto count = [&](std::string_view member, int64_t least) -> std::optional<int64_t> {
    const Setting* value = map.find(member);
    if (value == nullptr) return std::nullopt;
    return read_value(*value, fmt::format("{}.{}", key, member), whole(least, kMostSequences));
  };
  Job::Data::Phase phase = {read_point(map, "from", key),
                            {},
                            count("sequence_length", 2),
                            count("global_batch", 1),
                            count("micro_batch", 1)};
  if (const Setting* train = map.find("train")) {
    phase.train = read_sources(*train, key + ".train", paths);
    if (phase.train.size() > kMostSources ||
        std::ranges::all_of(phase.train, [](const Source& source) { return source.weight == 0; }))
      refuse(map, "{}.train needs from 1 to {} sources, and a weight above 0.", key, kMostSources);
  }
  if (map.items.size() == 1)
    refuse(map, "{} changes nothing. Give it {}.", key, list_of(std::span(kMembers).subspan(1)));
  return phase;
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
    sources = read_sources(value, "data.train", paths);
    if (sources.size() == 1 && sources[0].columns.empty() && sources[0].encoding.empty() &&
        sources[0].weight != 0)
      job.data.train = std::exchange(sources, {})[0].path;
    return true;
  };
  const auto write = [](const Job& job) {
    if (job.data.train_sources.empty()) return data_files().print(job.data.train);
    return from_json(to_json(job.data.train_sources));
  };
  return {fmt::format("a file, folder or glob, or a list of up to {} {{path, weight, columns, encoding}}",
                      kMostSources),
          read, write, reset};
}

KeyType held_out_data() {
  const auto reset = [](Job& job) {
    job.data.eval.clear();
    job.data.eval_sets.clear();
  };
  const auto read = [reset](const Setting& value, const PathRules& paths, Job& job) {
    reset(job);
    if (value.kind == Setting::Kind::scalar) {
      const std::optional<std::string> files = data_files().parse(value, paths);
      job.data.eval = files.value_or("");
      return files.has_value();
    }
    if (value.items.size() > kMostSources) return false;
    std::vector<Job::Data::HeldOut>& sets = job.data.eval_sets;
    for (const Setting& item : value.as_list()) {
      Job::Data::HeldOut set = read_held_out(value, item, fmt::format("data.eval[{}]", sets.size()), paths);
      if (std::ranges::count(sets, set.name, &Job::Data::HeldOut::name) > 0)
        refuse(value, "data.eval has two sets named {}. Give each a name of its own.", quote(set.name));
      sets.push_back(std::move(set));
    }
    return true;
  };
  const auto write = [](const Job& job) {
    if (job.data.eval_sets.empty()) return data_files().print(job.data.eval);
    Json::Array list;
    for (const auto& [name, source] : job.data.eval_sets)
      list.emplace_back(to_json(source)).set("name", name);
    return from_json(list);
  };
  return {"a file, folder or glob, or a list of {name, path, columns, encoding}", read, write, reset};
}

Format<std::vector<Job::Data::Phase>> phase_list() {
  using Phases = std::vector<Job::Data::Phase>;
  const auto parse = [](const Setting& value, const PathRules& paths) -> std::optional<Phases> {
    constexpr size_t kMostPhases = 64;
    Phases phases;
    if (means_off(value)) return phases;
    for (const Setting& item : value.as_list()) {
      if (item.kind != Setting::Kind::map || phases.size() == kMostPhases) return std::nullopt;
      phases.push_back(read_phase(item, fmt::format("data.phases[{}]", phases.size()), paths));
    }
    return phases;
  };
  const auto print = [](const Phases& phases) {
    Json::Array list;
    for (const Job::Data::Phase& phase : phases) {
      Json& item = list.emplace_back(Json::Object{{"from", job::to_json(run_point().print(phase.from))}});
      if (!phase.train.empty()) item.set("train", to_json(phase.train));
      if (phase.sequence_length) item.set("sequence_length", *phase.sequence_length);
      if (phase.global_batch) item.set("global_batch", *phase.global_batch);
      if (phase.micro_batch) item.set("micro_batch", *phase.micro_batch);
    }
    return list.empty() ? Setting{} : from_json(list);
  };
  return {"a list of up to 64 {from, train, sequence_length, global_batch, micro_batch}", parse, print};
}

KeyType batch_ramp() {
  const auto read = [](const Setting& value, const PathRules& /*paths*/, Job& job) {
    job.train.batch_ramp.reset();
    if (means_off(value)) return true;
    if (value.kind != Setting::Kind::map) return false;
    constexpr std::string_view kMembers[] = {"from", "until"};
    check_members(value, "train.batch_ramp", kMembers);
    const Setting* from = value.find("from");
    if (from == nullptr) return false;
    job.train.batch_ramp = {read_value(*from, "train.batch_ramp.from", whole(1, kMostSequences)),
                            read_point(value, "until", "train.batch_ramp")};
    return true;
  };
  const auto write = [](const Job& job) {
    const auto& ramp = job.train.batch_ramp;
    if (!ramp) return Setting{};
    return from_json(
        Json::Object{{"from", ramp->from}, {"until", job::to_json(run_point().print(ramp->until))}});
  };
  return {.accepts = "sequences and a point, as in {from: 32, until: 1e9 tokens}",
          .read = read,
          .write = write,
          .reset = [](Job& job) { job.train.batch_ramp.reset(); },
          .has_members = true,
          .members_turn_it_on = true};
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
