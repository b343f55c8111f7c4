#include "job/settings_reader.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/text.h"
#include "job/key_types.h"
#include "job/keys.h"

namespace strata::job {
namespace {

// Our key for what other trainers call `name`, or "".
std::string key_for_synonym(std::string_view name) {
  const std::map<std::string, std::set<std::string_view>> synonyms = {
      {"output", {"output_dir", "out_dir"}},
      {"threads", {"num_threads"}},
      {"model.from", {"base_model", "model_name_or_path", "pretrained", "name"}},
      {"data.train", {"dataset", "train_file", "datasets"}},
      {"data.eval", {"validation", "valid"}},
      {"data.eval_fraction", {"val_set_size", "val_size", "held_out"}},
      {"data.packing", {"sample_packing"}},
      {"data.sequence_length", {"cutoff_len", "seq_len", "max_length", "max_seq_length", "block_size"}},
      {"data.chat_template", {"template"}},
      {"train", {"training"}},
      {"train.steps", {"max_steps"}},
      {"train.epochs", {"num_epochs", "num_train_epochs"}},
      {"train.global_batch", {"batch", "batch_size", "global_batch_size"}},
      {"train.micro_batch", {"micro_batch_size", "gradient_accumulation_steps"}},
      {"train.precision", {"bf16"}},
      {"train.eval_every", {"eval_steps"}},
      {"optimizer.lr", {"learning_rate"}},
      {"optimizer.eps", {"epsilon"}},
      {"optimizer.clip_norm", {"max_grad_norm", "grad_clip"}},
      {"optimizer.schedule", {"lr_scheduler"}},
      {"optimizer.warmup_steps", {"warmup", "warmup_ratio"}},
      {"offload.recompute", {"gradient_checkpointing"}},
      {"checkpoint.every", {"save_steps"}},
  };
  for (const auto& [key, names] : synonyms) {
    if (names.contains(name)) return key;
  }
  return "";
}

std::string join(std::string_view section, std::string_view name) {
  return section.empty() ? std::string(name) : fmt::format("{}.{}", section, name);
}

// What may stand directly in `section`; at the top level, that includes the sections.
std::vector<std::string> names_in(std::string_view section) {
  std::vector<std::string> names;
  for (const JobKey& key : job_keys()) {
    if (key.section() != section && !section.empty()) continue;
    const std::string_view name = key.section() == section ? key.leaf() : key.section();
    if (names.empty() || names.back() != name) names.emplace_back(name);
  }
  return names;
}

bool is_section(std::string_view name) {
  return !name.empty() && !names_in(name).empty();
}

// Every key or section whose last part is `leaf`.
std::string places_of(std::string_view leaf) {
  std::vector<std::string_view> places;
  if (is_section(leaf)) places.push_back(leaf);
  for (const JobKey& key : job_keys()) {
    if (key.leaf() == leaf) places.push_back(key.name);
  }
  return list_of(places);
}

std::string likely_intent(std::string_view section, std::string_view leaf) {
  if (std::string places = places_of(leaf); !places.empty()) return places;
  const std::string neighbour = nearest_word(leaf, names_in(section));
  if (!neighbour.empty()) return join(section, neighbour);
  if (std::string key = key_for_synonym(leaf); !key.empty()) return key;
  std::vector<std::string> leaves = names_in("");
  for (const JobKey& key : job_keys()) leaves.emplace_back(key.leaf());
  return places_of(nearest_word(leaf, leaves));
}

[[noreturn]] void refuse_unknown(const std::string& name, const Setting& value) {
  const size_t dot = name.rfind('.');
  const std::string leaf = dot == std::string::npos ? name : name.substr(dot + 1);
  std::string section = dot == std::string::npos ? "" : name.substr(0, dot);
  if (!section.empty() && !is_section(section)) section = nearest_word(section, names_in(""));
  if (!is_section(section)) section.clear();
  const std::string intent =
      find_job_key(join(section, leaf)) != nullptr ? join(section, leaf) : likely_intent(section, leaf);
  if (!intent.empty())
    throw InputError("{}: {} is not a job key. Did you mean {}?", value.origin, quote(name), intent);
  throw InputError("{}: {} is not a job key. {} takes {}.", value.origin, quote(name),
                   section.empty() ? "The top level" : section, list_of(names_in(section)));
}

// Sets the member that a dotted `path` names, making maps on the way.
void set_member(Setting& map, std::string_view path, const Setting& value) {
  const size_t dot = path.find('.');
  const std::string name(path.substr(0, dot));
  if (map.kind != Setting::Kind::map) map = {.kind = Setting::Kind::map, .name = map.name};
  auto member = std::ranges::find(map.items, name, &Setting::name);
  if (member == map.items.end()) member = map.items.emplace(member);
  if (dot == std::string_view::npos) {
    *member = value;
  } else {
    set_member(*member, path.substr(dot + 1), value);
  }
  member->name = name;
}

class SettingsReader {
 public:
  SettingsReader(const PathRules& paths, Job& job) : paths_(paths), job_(job) {}

  void read_members(std::string_view section, const Setting& map) {
    for (const Setting& member : map.items) read(join(section, member.name), member);
  }

  const std::set<std::string>& named() const { return named_; }

 private:
  void read(const std::string& name, const Setting& value) {
    const auto [first, is_new] = origins_.emplace(name, value.origin);
    if (!is_new) {
      throw InputError("{}: {} is repeated; it was first set at {}. Keep one.", value.origin, name,
                       first->second);
    }
    if (const JobKey* key = find_job_key(name)) return assign(*key, value);
    if (is_section(name)) return read_section(name, value);
    for (const JobKey& key : job_keys()) {
      if (key.type.has_members && name.starts_with(join(key.name, ""))) {
        return assign_member(key, name.substr(key.name.size() + 1), value);
      }
    }
    refuse_unknown(name, value);
  }

  void read_section(const std::string& name, const Setting& value) {
    if (value.kind == Setting::Kind::map) return read_members(name, value);
    const bool can_be_off = name == "parallel" || name == "offload" || name == "checkpoint";
    if (value.is_empty() || value.is_auto() || (can_be_off && key_types::means_off(value))) return;
    throw InputError("{}: {} is {}, but it is a section. Put its keys on indented lines below it: {}.{}",
                     value.origin, name, describe(value), list_of(names_in(name)),
                     name == "model"  ? " Did you mean model.from?"
                     : name == "data" ? " Did you mean data.train?"
                                      : "");
  }

  void assign_member(const JobKey& key, std::string_view path, const Setting& value) {
    Setting whole = key.type.write(job_);
    if (!key.type.members_turn_it_on && whole.kind != Setting::Kind::map) {
      throw InputError("{}: {} can be set singly only where the job gives {} inline.", value.origin,
                       quote(join(key.name, path)), key.name);
    }
    if (std::count(path.begin(), path.end(), '.') >= Json::kMaxDepth) {
      throw InputError("{}: the key is nested more than {} levels deep.", value.origin, Json::kMaxDepth);
    }
    set_member(whole, path, value);
    whole.origin = value.origin;
    assign(key, whole);
  }

  void assign(const JobKey& key, const Setting& value) {
    key.assign(value, paths_, job_);
    named_.emplace(key.name);
    if (key.type.write(job_).is_empty()) return;
    for (const auto& group : alternative_keys()) {
      if (std::ranges::count(group, key.name) == 0) continue;
      for (const std::string_view other : group) {
        if (other != key.name && !origins_.contains(other)) find_job_key(other)->assign({}, paths_, job_);
      }
    }
  }

  const PathRules& paths_;
  Job& job_;
  std::set<std::string> named_;
  std::map<std::string, std::string, std::less<>> origins_;  // of the names read so far
};

}  // namespace

std::set<std::string> apply_settings(const Setting& settings, const PathRules& paths, Job& job) {
  STRATA_CHECK(settings.kind == Setting::Kind::map);
  SettingsReader reader(paths, job);
  reader.read_members("", settings);
  return reader.named();
}

}  // namespace strata::job
