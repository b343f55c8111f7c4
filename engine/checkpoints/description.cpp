#include "engine/checkpoints/description.h"

#include <algorithm>

#include "engine/checkpoints/saved_model.h"
#include "engine/setup/agreement.h"
#include "job/keys.h"
#include "models/architecture.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

Json sorted(const Json& value) {
  if (value.object() == nullptr) return value;
  Json::Object members = *value.object();
  std::sort(members.begin(), members.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  for (auto& [name, member] : members) member = sorted(member);
  return members;
}

}  // namespace

std::vector<checkpoint::SavedSetting> settings_of(const Job& job, const Job& resolved) {
  std::vector<checkpoint::SavedSetting> settings;
  for (const job::JobKey& key : job::job_keys()) {
    const job::Setting asked = key.type.write(job);
    const bool was_auto = asked.is_auto() || (key.name == "parallel.stages" && job.parallel.stages.empty());
    settings.push_back({std::string(key.name), key.text_in(resolved), was_auto});
  }
  return settings;
}

// Later versions must give the same texts, or they would refuse every earlier checkpoint.
checkpoint::Identity identity_of(const Job& resolved, const ModelInputs& inputs,
                                 const std::optional<InitialWeights>& weights, const Samples& data,
                                 const checkpoint::Manifest* earlier) {
  // Random weights that are frozen are drawn again at each start.
  const models::Tuning& tuning = inputs.model().tuning;
  std::string frozen = tuning.lora ? fmt::format(", LoRA alpha {}", tuning.lora->alpha) : "";
  if (!weights && !tuning.trains_all()) frozen += fmt::format(", seed {}", resolved.seed);
  if (tuning.nf4) frozen += ", in NF4";
  const std::string layers =
      inputs.model().config_use.is_built_in
          ? ""
          : ", layers " + short_digest(models::arithmetic_of(*inputs.unscaled().architecture));
  const std::string start =
      fmt::format("config {}, weights {}{}{}", short_digest(sorted(inputs.unscaled().config).dump()),
                  weights ? sample_digest(inputs.model(), *weights) : "random", frozen, layers);
  const ModelIdentity before = ModelIdentity::parse(earlier != nullptr ? earlier->identity.model : "");
  const ModelIdentity now = {start, inputs.trained_tokens(), inputs.has_adapter_tokenizer(),
                             before.base_digest, before.carried_digest};
  const Job::Data& keys = resolved.data;
  return {
      .model = (inputs.is_from_own_checkpoint() ? before : now).to_text(),
      .tokenizer = inputs.tokenizer() != nullptr ? inputs.tokenizer()->fingerprint().substr(0, 16) : "none",
      .data = fmt::format("tokens {}, length {}, {}, {}", short_digest(data.fingerprint()),
                          keys.sequence_length.value(), keys.packing ? "packed" : "unpacked",
                          keys.shuffle ? fmt::format("seed {}", resolved.seed) : "unshuffled")};
}

checkpoint::Identity identity_to_save(checkpoint::Identity identity, const RunBase& base) {
  ModelIdentity model = ModelIdentity::parse(identity.model);
  model.base_digest = base.digest();
  model.carried_digest = base.rest().digest();
  identity.model = model.to_text();
  return identity;
}

std::map<std::string, std::string> attachments_of(const Job& job, const ModelInputs& inputs,
                                                  const RunBase& base, const fs::path& scratch) {
  std::map<std::string, std::string> files = {
      {"config.json", base.configs().model.dump(2) + '\n'},
      {"generation_config.json", base.configs().generation.dump(2) + '\n'}};
  files.merge(base.rest().attachments());
  if (!inputs.model().tuning.trains_all())
    files[kTuningName] = to_text(SavedTuning{inputs.model().tuning, base.name(), job.seed, base.digest()});
  if (inputs.tokenizer() == nullptr) return files;

  FileSystem& disk = real_file_system();
  disk.remove_all(scratch);
  disk.make_folder(scratch, FileSystem::Privacy::usual);
  inputs.tokenizer()->save(scratch);
  for (const std::string& name : disk.list(scratch))
    files[name] = read_file(scratch / name, Json::kMaxFileBytes);
  disk.remove_all(scratch);
  return files;
}

}  // namespace strata::engine
