#include "models/files/hub.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <set>
#include <vector>

#include "core/error.h"
#include "core/file.h"
#include "core/text.h"
#include "models/files/carried.h"
#include "models/files/hub_cache.h"
#include "models/files/hub_client.h"
#include "models/files/weight_files.h"

namespace strata::models {
namespace {

namespace fs = std::filesystem;

constexpr char kConfigName[] = "config.json";
constexpr char kTokenizerName[] = "tokenizer.json";
constexpr char kTemplateFolder[] = "additional_chat_templates";

// NAME or ORG/NAME, by the Hub's rules.
bool is_hub_id(const std::string& source) {
  const auto is_word = [](unsigned char letter) { return std::isalnum(letter) || letter == '_'; };
  const auto is_allowed = [&](char letter) { return is_word(letter) || letter == '-' || letter == '.'; };
  const auto is_name = [&](const std::string& name) {
    return !name.empty() && name.size() <= 96 && is_word(name.front()) && is_word(name.back()) &&
           std::all_of(name.begin(), name.end(), is_allowed) && name.find("--") == std::string::npos &&
           name.find("..") == std::string::npos;
  };
  const size_t slash = source.find('/');
  if (slash == std::string::npos) return is_name(source);
  return is_name(source.substr(0, slash)) && is_name(source.substr(slash + 1));
}

// " Did you mean ...?" if a folder beside the missing one has nearly its name.
std::string suggest_folder(fs::path missing) {
  if (!missing.has_filename()) missing = missing.parent_path();
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry :
       fs::directory_iterator(missing.has_parent_path() ? missing.parent_path() : ".", ignored)) {
    if (entry.is_directory(ignored)) names.push_back(entry.path().filename());
  }
  const std::string nearest = nearest_word(missing.filename().string(), names);
  return nearest.empty()
             ? ""
             : fmt::format(" Did you mean {}?", quote(missing.replace_filename(nearest).string()));
}

// Points from a run folder, or from a model's folder in the Hub cache, to the model inside it.
void check_has_config(const fs::path& folder) {
  const auto has = [&](const fs::path& name) { return is_present(folder / name); };
  if (has(kConfigName)) return;
  std::string advice = "Name the folder that holds it, beside the weights.";
  if (has(fs::path("model") / kConfigName)) {
    advice = fmt::format("Did you mean {}?", quote((folder / "model").string()));
  } else if (has("run.json")) {
    advice = "It is the folder of a run that has exported no model.";
  } else if (has("adapter_config.json")) {
    advice = "It holds an adapter: name its base model in model.from, and this folder in model.lora.from.";
  } else if (has("snapshots")) {
    advice = "Name the model's Hub id, or one of the folders in its snapshots.";
  }
  throw InputError("{}: the folder has no {}. {}", folder.string(), kConfigName, advice);
}

// The file without which a repository is of no use.
const char* first_file(ModelParts parts) {
  return parts.config ? kConfigName : kTokenizerName;
}

bool is_named_template(const std::string& path) {
  const fs::path file(path);
  return file.parent_path() == kTemplateFolder && file.extension() == ".jinja" &&
         std::ranges::none_of(path, [](unsigned char letter) { return letter < ' '; });
}

enum class Presence { cached, absent, unknown };

// Calls `obtain` for each file that `parts` asks for. Returns the first that is needed and not cached, or
// that would change the result and may exist; or "". `listed` has paths that the commit is known to have.
std::string obtain_files(ModelParts parts, const fs::path& snapshot, const std::set<std::string>& listed,
                         const std::function<Presence(const std::string& name)>& obtain) {
  const auto has = [&](const std::string& name) { return obtain(name) == Presence::cached; };
  if (!has(first_file(parts))) return first_file(parts);
  // A tokenizer may take its end token from the config.
  std::vector<std::string> optional = {parts.config ? "generation_config.json" : kConfigName};
  if (parts.tokenizer) {
    for (const std::string& path : listed) {
      if ((is_named_template(path) || path == "processor_config.json") && !has(path)) return path;
    }
    // Few caches say whether these two exist. They come first, so a download that stops is still noticed.
    for (const char* name : {"added_tokens.json", "chat_template.json"}) {
      if (!has(name) && listed.contains(name)) return name;
    }
    optional.insert(optional.end(), {kTokenizerName, "tokenizer_config.json", "special_tokens_map.json",
                                     "chat_template.jinja"});
  }
  if (parts.processor)
    optional.insert(optional.end(), std::begin(kProcessorFileNames), std::end(kProcessorFileNames));
  for (const std::string& name : optional) {
    if (obtain(name) == Presence::unknown) return name;
  }
  if (!parts.weights || has(kWeightsName)) return "";
  if (!has(kIndexName)) return kWeightsName;
  for (const auto& [shard, tensors] : read_shard_index(snapshot / kIndexName)) {
    if (!has(shard)) return shard;
  }
  return "";
}

// The snapshot of the model's main branch, in the cache or brought into it.
class SnapshotFinder {
 public:
  SnapshotFinder(const std::string& id, ModelParts parts, const HubSettings& settings, Reporter& reporter)
      : id_(id), parts_(parts), settings_(settings), reporter_(reporter), cache_(settings.cache_folder, id) {}

  fs::path find() {
    const std::string cached = cache_.main_commit();
    const std::string missing = first_missing(cached);
    const std::string way_out =
        cached.empty() || !cache_.has(cached, first_file(parts_))
            ? suggest_folder(id_)
            : fmt::format(" Run once with the Hub in reach; or, if the copy is whole, name its folder: {}",
                          cache_.snapshot(cached).string());
    if (settings_.offline) {
      if (missing.empty()) return cache_.snapshot(cached);
      throw InputError(
          "{} is not a folder, the cache {} has no {} for a model of that name, and "
          "HF_HUB_OFFLINE forbids asking for it.{}",
          quote(id_), settings_.cache_folder.string(), quote(missing), way_out);
    }
    std::string cause;
    bool is_rate_limited = false;
    try {
      return update(missing.empty());
    } catch (const ServerBusy& error) {
      is_rate_limited = error.status == 429;
      cause = fmt::format("{} is busy: {}.", settings_.endpoint, error.what());
    } catch (const NetworkError& error) {
      cause = fmt::format("The request to {} failed: {}.", settings_.endpoint, error.what());
    } catch (const HubUnavailable& error) {
      cause = error.what();
    }
    // Once the Hub has named this very commit, the failure concerns a file that the cache may lack.
    if (missing.empty() && newest_ != cached) {
      reporter_.notice(fmt::format("{}: using the cached copy, which may be out of date. {}", id_, cause));
      return cache_.snapshot(cached);
    }
    if (!newest_.empty() || is_rate_limited)
      throw Error("{}: the download stopped. {} Run the command again to go on.", id_, cause);
    throw InputError("{} is not a folder, and its {} could not be downloaded from the Hub. {}{}", quote(id_),
                     quote(missing), cause, way_out);
  }

 private:
  Presence presence_of(const std::string& commit, const std::string& name) const {
    if (cache_.has(commit, name)) return Presence::cached;
    return cache_.lacks_for_certain(commit, name) ? Presence::absent : Presence::unknown;
  }

  std::string first_missing(const std::string& commit) const {
    if (commit.empty()) return first_file(parts_);
    return obtain_files(
        parts_, cache_.snapshot(commit), cache_.all_files(commit).value_or(std::set<std::string>()),
        [&](const std::string& name) {
          const Presence known = presence_of(commit, name);
          return known == Presence::unknown && settings_.trusts_cache ? Presence::absent : known;
        });
  }

  // As in `transformers`, a mirror that lists no folders has no named templates.
  std::set<std::string> list_templates(HubClient& client) const {
    if (auto files = cache_.all_files(newest_)) return *std::move(files);
    if (!parts_.tokenizer || cache_.lacks_for_certain(newest_, kTemplateFolder)) return {};
    const HubClient::Listing& listed = client.list_patiently(newest_, kTemplateFolder);
    if (listed && listed->empty()) cache_.note_absent(newest_, kTemplateFolder);
    return listed.value_or(std::set<std::string>());
  }

  // With a whole copy to fall back on, a busy Hub is not waited for.
  fs::path update(bool has_copy) {
    HubClient client(id_, settings_, reporter_);
    const auto first = has_copy ? client.look_up("main", first_file(parts_))
                                : client.look_up_patiently("main", first_file(parts_));
    if (!first) throw HubUnavailable("The Hub's repository of that name has no {}.", first_file(parts_));
    newest_ = first->commit;
    const auto fetch = [&](const std::string& name) {
      if (const Presence known = presence_of(newest_, name); known != Presence::unknown) return known;
      const auto file = name == first->name ? first : client.look_up_patiently(newest_, name);
      file ? client.download(*file, cache_) : cache_.note_absent(newest_, name);
      return file ? Presence::cached : Presence::absent;
    };
    const std::string missing = obtain_files(parts_, cache_.snapshot(newest_), list_templates(client), fetch);
    if (is_named_template(missing)) throw HubUnavailable("The Hub lists {}, and has none.", quote(missing));
    if (!missing.empty()) {
      throw InputError(
          "{}: the model on the Hub has no {}. Strata reads only safetensors weights: load the model in "
          "`transformers` and call `save_pretrained` to convert it.",
          id_, quote(missing));
    }
    cache_.note_main_commit(newest_);
    return cache_.snapshot(newest_);
  }

  const std::string& id_;
  ModelParts parts_;
  const HubSettings& settings_;
  Reporter& reporter_;
  HubCache cache_;
  std::string newest_;  // the commit that the Hub named, once it has answered
};

}  // namespace

fs::path find_model_folder(const std::string& source, ModelParts parts, const HubSettings& settings,
                           Reporter& reporter) {
  std::error_code error;
  const fs::file_status status = fs::status(source, error);
  if (fs::is_directory(status)) {
    if (parts.config) check_has_config(source);
    return source;
  }
  if (fs::exists(status)) {
    throw InputError("{} is a file. Name the model's folder, the one that holds {}.", quote(source),
                     kConfigName);
  }
  if (!is_hub_id(source)) {
    throw InputError("{} is neither a folder ({}) nor a Hub id such as openai-community/gpt2.{}",
                     quote(source), error.message(), suggest_folder(source));
  }
  try {
    return SnapshotFinder(source, parts, settings, reporter).find();
  } catch (const fs::filesystem_error& failure) {
    throw Error("{}: cannot use the model cache: {}.", failure.path1().string(), failure.code().message());
  }
}

}  // namespace strata::models
