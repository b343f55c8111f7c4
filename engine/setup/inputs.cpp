#include "engine/setup/inputs.h"

#include <algorithm>

#include "core/cpu/cpu_device.h"
#include "core/error.h"
#include "core/text.h"
#include "models/build_model.h"

namespace strata {
namespace {

namespace fs = std::filesystem;

// `home` is the folder of the model's config.json, if it has one.
std::unique_ptr<Tokenizer> find_tokenizer(const Job& job, const fs::path& home, const HubSettings& hub,
                                          Reporter& reporter) {
  const std::string& name = job.model.tokenizer;
  if (name == "bytes") return make_bytes_tokenizer();
  if (name.empty())
    return !home.empty() && fs::exists(home / "tokenizer.json") ? load_tokenizer(home) : nullptr;
  if (fs::exists(name)) return load_tokenizer(name);
  return load_tokenizer(find_model_folder(name, {.config = false, .tokenizer = true}, hub, reporter));
}

// A model that starts from random weights takes what its config leaves out from the tokenizer.
void complete_from(const Tokenizer& tokenizer, Json& config) {
  if (config.object() == nullptr) return;
  if (config.find("vocab_size") == nullptr) config.set("vocab_size", tokenizer.vocabulary_size());
  const std::optional<int32_t> end = tokenizer.end_of_sequence();
  if (!end) return;
  const std::vector<int32_t> opening = tokenizer.encode("");
  if (config.find("bos_token_id") == nullptr)
    config.set("bos_token_id", opening.empty() ? *end : opening.front());
  if (config.find("eos_token_id") == nullptr) config.set("eos_token_id", *end);
}

}  // namespace

ModelInputs::ModelInputs(const Job& job, const Environment& environment, Reporter& reporter)
    : source_(job.model.from), hub_(environment.hub) {
  fs::path file = job.model.config_path;
  if (!source_.empty()) {
    folder_ = find_model_folder(source_, {.tokenizer = job.model.tokenizer.empty()}, hub_, reporter);
    file = folder_ / "config.json";
  }
  Json config = file.empty() ? job.model.config : Json::read(file);
  tokenizer_ = find_tokenizer(job, file.empty() ? file : fs::absolute(file).parent_path(), hub_, reporter);
  if (source_.empty() && tokenizer_) complete_from(*tokenizer_, config);
  model_ = file.empty() ? build_model(config, job.locate("model.config"), ConfigOrigin::job, reporter)
                        : build_model(config, file.string(), ConfigOrigin::file, reporter);
}

std::optional<WeightReader> ModelInputs::open_weights(Reporter& reporter) const {
  if (source_.empty()) return {};
  const fs::path folder = find_model_folder(source_, {.weights = true}, hub_, reporter);
  return WeightReader(folder, model_.parameters(), model_.naming, reporter);
}

std::string ModelInputs::describe() const {
  return fmt::format("{}, {} parameters, {} of width {}, from {}", model_.family,
                     format_count(model_.parameter_count()), count_of(model_.layers, "layer"), model_.width,
                     source_.empty() ? "random weights" : source_);
}

int64_t resolve_sequence_length(const Job& job, const Model& model, Reporter& reporter) {
  const int64_t length = job.data.sequence_length.value_or(std::min<int64_t>(1024, model.max_positions));
  if (length <= model.max_positions) return length;
  const std::string key = job.locate("data.sequence_length");
  if (!model.rope) {
    throw InputError("{} is {}, but the model has only {} positions. Use {} or less.", key, length,
                     model.max_positions, model.max_positions);
  }
  reporter.notice(fmt::format("{} is {}, beyond the {} positions in the model's config.", key, length,
                              model.max_positions));
  return length;
}

Samples::Samples(const Job& job, Part part, const ModelInputs& inputs, const Environment& environment,
                 Reporter& reporter)
    : dataset_(Dataset::open({.path = part == Part::train ? job.data.train : job.data.eval,
                              .tokenizer = inputs.tokenizer(),
                              .vocabulary_size = inputs.model().vocabulary_size,
                              .cache_folder = environment.cache_folder,
                              .threads = thread_count(job)},
                             reporter)),
      sampler_(dataset_, {.sequence_length = job.data.sequence_length.value(),
                          .shuffle = part == Part::train && job.data.shuffle,
                          .packing = job.data.packing,
                          .seed = static_cast<uint64_t>(job.seed)}) {}

std::span<const Sequence> Samples::read(int64_t first, int64_t count) {
  if (static_cast<int64_t>(sequences_.size()) < count) sequences_.resize(count);
  for (int64_t i = 0; i < count; ++i) sampler_.read(first + i, sequences_[i]);
  return std::span(sequences_).first(count);
}

std::string Samples::describe() const {
  return fmt::format("{} tokens in {}, {}", format_count(dataset_.token_count()),
                     count_of(dataset_.document_count(), "document"),
                     count_of(sequences_per_epoch(), "sequence"));
}

int thread_count(const Job& job) {
  return job.threads ? static_cast<int>(*job.threads) : usable_cores();
}

}  // namespace strata
