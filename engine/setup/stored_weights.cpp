#include "engine/setup/stored_weights.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/cpu/cpu_device.h"
#include "core/file.h"
#include "core/hash.h"
#include "engine/checkpoints/saved_model.h"
#include "engine/setup/agreement.h"
#include "engine/setup/model_source.h"
#include "job/job.h"
#include "models/build_model.h"
#include "models/files/adapter.h"
#include "models/files/quantizer.h"
#include "models/files/weight_reader.h"
#include "models/random_weights.h"

namespace strata::engine {
namespace {

// 1 has no base_digest and no lora_tokens, 2 nothing about experts, and 3 no `nf4`.
constexpr int64_t kTuningFormat = 4;
constexpr int kMostBases = 16;

InitialWeights open_base(const SavedTuning& saved, const checkpoint::Manifest& manifest,
                         const std::string& source, const Model& model, const models::HubSettings& hub,
                         Reporter& reporter, int depth) {
  if (saved.base.empty()) {
    return {[seed = saved.seed](const models::Parameter& parameter, int64_t first, std::span<float> values) {
      draw_weights(parameter, seed, first, values, 1);
    }};
  }
  if (depth == kMostBases) throw InputError("More than {} checkpoints start from each other.", kMostBases);
  const auto is_unchanged = [&](const InitialWeights& base) {
    if (!saved.base_digest.empty()) return weights_digest(model, base.read) == saved.base_digest;
    return manifest.identity.model.find("weights " + sample_digest(model, base)) != std::string::npos;
  };
  if (const std::optional<std::filesystem::path> kept = kept_base_beside(source)) {
    InitialWeights base = open_stored_weights(*kept, model, hub, reporter);
    if (is_unchanged(base)) return base;
  }
  models::HubSettings trusting = hub;
  trusting.trusts_cache = true;
  InitialWeights base =
      path_exists(std::filesystem::path(saved.base) / checkpoint::kManifestName)
          ? open_saved_weights(std::make_shared<checkpoint::Reader>(real_file_system(), saved.base),
                               saved.base, model, hub, reporter, depth + 1)
          : open_stored_weights(saved.base, model, trusting, reporter);
  if (!is_unchanged(base))
    throw InputError("{}: the weights have changed since. Put back those that the run started from.",
                     saved.base);
  return base;
}

}  // namespace

std::string tensor_digests(const Model& model, const models::ReadParameter& read, int part, int parts) {
  constexpr int64_t kElementsPerRead = int64_t{1} << 20;
  const std::vector<models::Parameter> parameters = model.base_parameters();
  std::string digests;
  std::vector<float> values;
  for (size_t index = part; index < parameters.size(); index += parts) {
    const models::Parameter& parameter = parameters[index];
    // What is stored transposed can be read only in whole rows.
    const int64_t step = round_up(kElementsPerRead, parameter.row_length());
    std::string pieces = parameter.name;
    for (int64_t first = 0; first < parameter.elements(); first += step) {
      values.resize(std::min(step, parameter.elements() - first));
      read(parameter, first, values);
      pieces += digest({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
    }
    digests += digest(pieces);
  }
  return digests;
}

std::string digest_of_tensors(std::string_view digests) {
  std::vector<std::string_view> each;
  for (size_t at = 0; at < digests.size(); at += kDigestLength)
    each.push_back(digests.substr(at, kDigestLength));
  std::ranges::sort(each);
  return digest(fmt::format("{}", fmt::join(each, "")));
}

std::string weights_digest(const Model& model, const models::ReadParameter& read) {
  return digest_of_tensors(tensor_digests(model, read, 0, 1));
}

std::string to_text(const SavedTuning& saved) {
  const models::Lora lora = saved.tuning.lora.value_or(models::Lora());
  Json::Object tokens;
  for (const auto& [module, ids] : lora.tokens)
    tokens.emplace_back(module, Json::Array(ids.begin(), ids.end()));
  // The older format serves where it can, so that a release that knows no other still reads it.
  const int64_t format = saved.tuning.nf4 ? kTuningFormat : lora.experts && !lora.doubles_gate_up ? 2 : 3;
  Json record = Json::Object{{"format", format},
                             {"base", saved.base},
                             {"base_digest", saved.base_digest},
                             {"seed", saved.seed},
                             {"freeze", Json::Array(saved.tuning.freeze.begin(), saved.tuning.freeze.end())},
                             {"lora_rank", lora.rank},
                             {"lora_alpha", lora.alpha},
                             {"lora_targets", Json::Array(lora.targets.begin(), lora.targets.end())},
                             {"lora_tokens", tokens}};
  if (format >= 3) {
    record.set("lora_experts", lora.experts);
    record.set("lora_doubles_gate_up", lora.doubles_gate_up);
  }
  if (format >= 4) record.set("nf4", saved.tuning.nf4);
  return record.dump(2) + '\n';
}

std::optional<SavedTuning> tuning_in(checkpoint::Reader& reader, const std::string& source) {
  const checkpoint::StoredFile* file = reader.manifest().find_file(kTuningName);
  if (file == nullptr) return std::nullopt;
  const std::string name = std::filesystem::path(source) / kTuningName;
  const Json record = Json::parse(reader.read(*file), name);
  const auto require = [&](bool holds) {
    if (!holds) throw InputError("{}: this version of Strata did not write it.", name);
  };
  const auto as = [&]<typename T>(const Json* value, const T* (Json::*typed)() const) {
    require(value != nullptr && (value->*typed)() != nullptr);
    return *(value->*typed)();
  };
  const auto names = [&](std::string_view key) {
    std::vector<std::string> list;
    for (const Json& item : as(record.find(key), &Json::array)) list.push_back(as(&item, &Json::string));
    return list;
  };
  const int64_t format = as(record.find("format"), &Json::integer);
  require(format >= 1 && format <= kTuningFormat);
  SavedTuning saved = {
      {names("freeze")}, as(record.find("base"), &Json::string), as(record.find("seed"), &Json::integer)};
  const int64_t rank = as(record.find("lora_rank"), &Json::integer);
  require(rank >= 0 && rank <= Job::Lora::kMostRank);
  if (rank > 0) saved.tuning.lora = {rank, as(record.find("lora_alpha"), &Json::real), names("lora_targets")};
  if (format == 1) return saved;
  if (format >= 4) saved.tuning.nf4 = as(record.find("nf4"), &Json::boolean);
  if (format >= 3 && saved.tuning.lora) {
    saved.tuning.lora->experts = as(record.find("lora_experts"), &Json::boolean);
    saved.tuning.lora->doubles_gate_up = as(record.find("lora_doubles_gate_up"), &Json::boolean);
  }
  saved.base_digest = as(record.find("base_digest"), &Json::string);
  for (const auto& [module, list] : as(record.find("lora_tokens"), &Json::object)) {
    require(rank > 0);
    std::vector<int32_t>& ids = saved.tuning.lora.value().tokens[module];
    for (const Json& item : as(&list, &Json::array)) {
      const int64_t id = as(&item, &Json::integer);
      require(id > (ids.empty() ? -1 : ids.back()) && id <= INT32_MAX);
      ids.push_back(static_cast<int32_t>(id));
    }
    require(!ids.empty());
  }
  return saved;
}

models::ReadParameter as_computed_with(const InitialWeights& weights, const Model& model, int threads) {
  return model.tuning.nf4 ? models::through_nf4(model.parameters(), weights.read, weights.quantized, threads)
                          : weights.read;
}

InitialWeights open_stored_weights(const std::string& source, const Model& model,
                                   const models::HubSettings& hub, Reporter& reporter) {
  const std::filesystem::path folder = models::find_model_folder(source, {.weights = true}, hub, reporter);
  const auto files =
      std::make_shared<models::WeightReader>(folder, model.base_parameters(), model.naming, reporter);
  return {std::bind_front(&models::WeightReader::read, files), files->stored_dtype(), "", files->carried(),
          std::bind_front(&models::WeightReader::read_quantized, files)};
}

InitialWeights open_saved_weights(const std::shared_ptr<checkpoint::Reader>& reader,
                                  const std::string& source, const Model& model,
                                  const models::HubSettings& hub, Reporter& reporter, int depth) {
  const checkpoint::Manifest& manifest = reader->manifest();
  const std::optional<SavedTuning> saved = tuning_in(*reader, source);
  const Model tuned = models::tune_model(model, saved ? saved->tuning : models::Tuning());
  check_tensors(manifest, tuned.trained_parameters(), {checkpoint::kWeights}, source);
  if (!saved) return {weights_in(reader), export_dtype_of(manifest)};

  models::ReadParameter base;
  try {
    base = as_computed_with(open_base(*saved, manifest, source, tuned, hub, reporter, depth), tuned,
                            usable_cores());
  } catch (const InputError& error) {
    if (depth > 0) throw;
    throw InputError("{} takes its frozen tensors from the model that its run started from. {}", source,
                     error.what());
  }
  // The caller's parameters are frozen as its own job says, not as the checkpoint's did.
  models::ReadParameter read = [base, trained = weights_in(reader), tuning = tuned.tuning](
                                   const models::Parameter& parameter, int64_t first,
                                   std::span<float> values) {
    (!parameter.is_adapter && tuning.freezes(parameter.name) ? base : trained)(parameter, first, values);
  };
  if (saved->tuning.lora) read = models::merge_adapters(tuned.parameters(), *saved->tuning.lora, read);
  return {read, export_dtype_of(manifest)};
}

}  // namespace strata::engine
