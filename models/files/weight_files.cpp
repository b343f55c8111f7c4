#include "models/files/weight_files.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "core/text.h"

namespace strata::models {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxIndexBytes = int64_t{32} << 20;

bool is_plain_file_name(const std::string& name) {
  const auto forbidden = [](unsigned char letter) { return letter == '/' || letter == '\\' || letter < ' '; };
  return !name.empty() && name != "." && name != ".." && name.size() <= 255 &&
         std::none_of(name.begin(), name.end(), forbidden);
}

[[noreturn]] void refuse_missing_weights(const fs::path& folder) {
  std::map<std::string, std::string> by_extension;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name != "training_args.bin") by_extension[entry.path().extension()] = name;
  }
  std::string advice = "To start from random weights, use model.config.";
  if (is_present(folder / "adapter_config.json")) {
    advice = "It holds an adapter: name its base model in model.from, and this folder in model.lora.from.";
  } else if (by_extension.contains(".safetensors")) {
    advice = fmt::format("It has {}, which is read only under the first name or through the index.",
                         quote(by_extension[".safetensors"]));
  } else {
    for (const char* extension : {".gguf", ".pth", ".pt", ".bin"}) {
      if (!by_extension.contains(extension)) continue;
      advice = fmt::format(
          "Strata does not read files such as {}: load the model in `transformers` and call "
          "`save_pretrained` to convert it.",
          quote(by_extension[extension]));
    }
  }
  throw InputError("{}: the folder has no {} or {}. {}", folder.string(), kWeightsName, kIndexName, advice);
}

void check_against_index(const WeightFile& shard, const std::vector<std::string>& listed) {
  const auto fault = [&](const std::string& name, const char* text) {
    return InputError("{}: tensor {} {}. Copy the index and all shards from one version of the model.",
                      shard.file.path().string(), quote(name), text);
  };
  std::set<std::string> unseen(listed.begin(), listed.end());
  for (const StoredTensor& tensor : shard.tensors) {
    if (unseen.erase(tensor.name) == 0) throw fault(tensor.name, "is here, but not according to the index");
  }
  if (!unseen.empty()) throw fault(*unseen.begin(), "is missing, though the index puts it here");
}

}  // namespace

ShardIndex read_shard_index(const fs::path& path) {
  const Json index = Json::parse(read_file(path, kMaxIndexBytes), path.string());
  const Json* map = index.find("weight_map");
  if (!map || !map->object() || map->object()->empty()) {
    throw InputError("{}: the index needs a weight_map from tensor names to file names.", path.string());
  }
  ShardIndex shards;
  for (const auto& [name, shard] : *map->object()) {
    if (!shard.string() || !is_plain_file_name(*shard.string())) {
      throw InputError("{}: tensor {} is mapped to {}, which is not the name of a file in the same folder.",
                       path.string(), quote(name), quote(shard.string() ? *shard.string() : shard.dump()));
    }
    shards[*shard.string()].push_back(name);
  }
  return shards;
}

WeightFile open_weight_file(const fs::path& path) {
  File file = File::open(path);
  std::vector<StoredTensor> tensors = read_safetensors_header(file);
  return {std::move(file), std::move(tensors)};
}

std::vector<WeightFile> open_weight_files(const fs::path& folder, Reporter& reporter) {
  std::vector<WeightFile> files;
  const bool has_index = is_present(folder / kIndexName);
  if (is_present(folder / kWeightsName)) {
    if (has_index) {
      reporter.notice(fmt::format("{} has both {} and an index of shards. The shards are not read.",
                                  folder.string(), kWeightsName));
    }
    files.push_back(open_weight_file(folder / kWeightsName));
    return files;
  }
  if (!has_index) refuse_missing_weights(folder);
  for (const auto& [shard, names] : read_shard_index(folder / kIndexName)) {
    if (!is_present(folder / shard)) {
      throw InputError("{}: the index lists the shard {}, which is missing. Download or copy it.",
                       (folder / kIndexName).string(), quote(shard));
    }
    files.push_back(open_weight_file(folder / shard));
    check_against_index(files.back(), names);
  }
  return files;
}

}  // namespace strata::models
