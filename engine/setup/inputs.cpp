#include "engine/setup/inputs.h"

#include <algorithm>

#include "core/cpu/cpu_device.h"
#include "core/error.h"
#include "core/file.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "data/jinja/template.h"
#include "data/tokenizer/unicode.h"
#include "engine/checkpoints/saved_model.h"
#include "engine/setup/model_source.h"
#include "engine/setup/rope_scaling.h"
#include "engine/setup/tuning.h"
#include "job/paths.h"
#include "job/scalars.h"
#include "models/build_model.h"
#include "models/files/folder_tensors.h"
#include "models/quantization.h"
#include "models/random_weights.h"
#include "models/wrappers.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

// Returns whether the job has one.
bool replace_chat_template(const Job& job, data::Tokenizer* tokenizer) {
  if (job.data.chat_template.value_or("none") == "none") return false;
  const std::string &file = *job.data.chat_template, key = job.locate("data.chat_template");
  if (tokenizer == nullptr)
    throw InputError("{} needs a tokenizer, and the model has none. Set model.tokenizer.", key);
  if (!fs::exists(file))
    throw InputError("{} takes a Jinja file, and {} does not exist. Use auto for the model's own.", key,
                     quote(file));
  std::string source = read_file(file, data::jinja::Template::kMaxBytes);
  if (source.starts_with(data::kByteOrderMark)) source.erase(0, data::kByteOrderMark.size());
  const data::jinja::Template checked(source, file);
  tokenizer->set_chat_template(std::move(source));
  return true;
}

// A quantization that Strata does not read is refused with its first tensor, if the weights are at hand.
void check_quantization(const Json& config, const std::string& source, const fs::path& folder) {
  try {
    models::stored_quantization(models::ConfigReader(config, source), {});
  } catch (const InputError& error) {
    const std::optional<std::string> tensor = models::first_quantized_tensor(folder);
    if (!tensor) throw;
    throw InputError("{} The first such tensor is {}.", error.what(), quote(*tensor));
  }
}

// With random weights there are no towers to carry, so the model is the wrapper's text model alone.
void leave_wrapper(Json& config, const std::string& source, std::span<const Family> families,
                   Reporter& reporter) {
  std::optional<Json> text = models::standalone_text_config(models::ConfigReader(config, source), families);
  if (!text) return;
  reporter.notice(fmt::format("{} describes a {}. Only its text_config is built, and it is exported as a {}.",
                              source, text_at(config, "model_type"), text_at(*text, "model_type")));
  config = *std::move(text);
}

// A model that starts from random weights takes what its config leaves out from the tokenizer.
void complete_from(const data::Tokenizer& tokenizer, Json& config) {
  if (config.object() == nullptr) return;
  if (config.find("vocab_size") == nullptr) config.set("vocab_size", tokenizer.vocabulary_size());
  const std::optional<int32_t> end = tokenizer.end_of_sequence();
  if (!end) return;
  const std::vector<int32_t> opening = tokenizer.encode("");
  if (config.find("bos_token_id") == nullptr)
    config.set("bos_token_id", opening.empty() ? *end : opening.front());
  if (config.find("eos_token_id") == nullptr) config.set("eos_token_id", *end);
}

// 0 for a run that had a scaling, since its length is no longer right without that.
int64_t unscaled_length_of(const checkpoint::Manifest& earlier) {
  constexpr std::string_view kKey = "model.rope_scaling";
  const std::string none = Job().text_of(kKey);
  if (earlier.value_of(kKey).value_or(none) != none) return 0;
  return job::parse_whole(earlier.value_of("data.sequence_length").value_or("")).value_or(0);
}

// A trained row starts as the adapter has it, or else as the base does.
void read_token_rows(const Model& model, const StartingAdapter* adapter, const models::ReadParameter& base,
                     const models::Parameter& rows, int64_t first, std::span<float> values) {
  const std::string module = rows.name.substr(0, rows.name.size() - models::kTokenRows.size());
  const std::vector<models::Parameter> parameters = model.base_parameters();
  const models::Parameter& table =
      *std::ranges::find(parameters, module + ".weight", &models::Parameter::name);
  const int64_t width = model.width;
  for (int64_t row = 0; const int32_t id : model.tuning.lora.value().tokens.at(module)) {
    const Range run = overlap({first, std::ssize(values)}, {row++ * width, width});
    if (run.empty()) continue;
    const std::span<float> part = values.subspan(run.first - first, run.count);
    if (adapter == nullptr || !adapter->read_row(module, id, run.first % width, part))
      base(table, id * width + run.first % width, part);
  }
}

}  // namespace

ModelInputs::ModelInputs(const Job& job, const Environment& environment, Reporter& reporter,
                         std::optional<RunStart> start, Purpose purpose)
    : source_(job.model.from), hub_(environment.hub) {
  const checkpoint::Manifest* earlier = start ? start->earlier : nullptr;
  hub_.trusts_cache = earlier != nullptr;
  if (!source_.empty()) find_folder(job, start, reporter);
  const fs::path file = source_.empty() ? job.model.config_path : folder_ / "config.json";
  if (!file.empty()) config_folder_ = fs::absolute(file).parent_path();
  const std::optional<KeptBase> kept = source_.empty() ? std::nullopt : KeptBase::in(folder_);
  Json config = kept ? kept->config : file.empty() ? job.model.config : Json::read(file);
  if (job.model.lora && !job.model.lora->from.empty()) adapter_.emplace(job, /*resumes=*/earlier != nullptr);
  find_tokenizer(job, earlier, reporter);
  replaces_template_ = replace_chat_template(job, tokenizer_.get());
  const std::string config_name = file.empty() ? job.locate("model.config") : file.string();
  if (!source_.empty()) check_quantization(config, config_name, folder_);
  if (source_.empty()) leave_wrapper(config, config_name, environment.families, reporter);
  if (source_.empty() && tokenizer_) complete_from(*tokenizer_, config);
  const models::ConfigOrigin origin = earlier != nullptr || belongs_to_a_run(folder_)
                                          ? models::ConfigOrigin::run
                                      : file.empty() ? models::ConfigOrigin::job
                                                     : models::ConfigOrigin::file;
  model_ = models::build_model(config, config_name, origin, reporter, environment.families);
  unscaled_ = {model_.config, model_.architecture};
  if (!job.model.rope_scaling.empty())
    model_ = apply_rope_scaling(job, model_, purpose, environment.families);
  if (earlier != nullptr) model_.resumed_length = unscaled_length_of(*earlier);
  if (tokenizer_) tokenizer_->set_model_type(std::string(text_at(config, "model_type")));

  if (adapter_) adapter_->respell(model_.naming);
  model_ = apply_tuning(job, adapter_ ? &adapter_->lora() : nullptr, std::move(model_));
  model_ = apply_quantization(
      job,
      source_.empty() ? std::nullopt
                      : stored_quantization(models::ConfigReader(config, config_name), model_.naming),
      adapter_ && adapter_->was_trained_on_nf4(), purpose == Purpose::train, std::move(model_));
  if (adapter_) adapter_->match(model_);
  if (purpose == Purpose::train) check_no_decay(job, model_);
}

void ModelInputs::find_folder(const Job& job, std::optional<RunStart> start, Reporter& reporter) {
  const bool starts_over = start && start->earlier == nullptr;
  const bool trains_all = !job.model.lora && job.model.freeze.empty();
  if (!starts_over && !trains_all) source_ = find_kept_base(job).value_or(source_);
  // Other commands need its config only once it is gone.
  const bool is_gone = !path_exists(source_), is_gone_folder = is_gone && !job::has_hub_id_form(source_);
  if (!starts_over && trains_all && (start ? is_gone || belongs_to_a_run(source_) : is_gone_folder)) {
    folder_ = own_checkpoint(job).value_or(fs::path());
    is_from_own_checkpoint_ = start && !folder_.empty();
    if (is_from_own_checkpoint_) return;
  }
  if (checkpoint_named(source_)) source_ = newest_result(source_, /*over_equal_checkpoint=*/false);
  if (const std::optional<fs::path> saved = checkpoint_named(source_)) {
    source_ = folder_ = *saved;
    checkpoint_ = std::make_shared<checkpoint::Reader>(real_file_system(), folder_);
    for (const checkpoint::StoredFile* small : attachments_in(checkpoint_->manifest()))
      checkpoint_->verify(*small);
  } else if (folder_.empty()) {
    folder_ = find_model_folder(source_, {.tokenizer = job.model.tokenizer.empty()}, hub_, reporter);
  }
}

void ModelInputs::find_tokenizer(const Job& job, const checkpoint::Manifest* earlier, Reporter& reporter) {
  std::string name = job.model.tokenizer;
  // A run keeps the tokenizer that it began with, and version 0.1 passed over the adapter's.
  if (name.empty() && adapter_ &&
      (earlier == nullptr || ModelIdentity::parse(earlier->identity.model).has_adapter_tokenizer)) {
    name = adapter_->tokenizer_folder();
    has_adapter_tokenizer_ = !name.empty();
  }
  replaces_tokenizer_ = !name.empty() && !config_folder_.empty();
  if (earlier != nullptr && !name.empty() && name != "bytes" && !path_exists(name))
    name = own_tokenizer_folder(job).value_or(name);
  if (name.empty()) {
    if (!config_folder_.empty() && fs::exists(config_folder_ / "tokenizer.json"))
      tokenizer_ = data::load_tokenizer(config_folder_);
  } else if (name == "bytes") {
    tokenizer_ = data::make_bytes_tokenizer();
  } else {
    tokenizer_ = data::load_tokenizer(
        fs::exists(name) ? fs::path(name)
                         : find_model_folder(name, {.config = false, .tokenizer = true}, hub_, reporter));
  }
}

bool ModelInputs::is_on_hub() const {
  return !source_.empty() && !is_from_own_checkpoint_ && !path_exists(source_);
}

std::unique_ptr<data::Tokenizer> ModelInputs::original_tokenizer() const {
  if (!replaces_tokenizer_) return nullptr;
  try {
    Reporter silent;
    return data::load_tokenizer(is_on_hub() ? find_model_folder(source_, {.tokenizer = true}, hub_, silent)
                                            : config_folder_);
  } catch (const InputError&) {
    return nullptr;  // which may be why the job names another
  }
}

ServingConfigs ModelInputs::serving_configs(const Job& job) const {
  const std::unique_ptr<data::Tokenizer> original = original_tokenizer();
  const std::optional<KeptBase> kept = source_.empty() ? std::nullopt : KeptBase::in(folder_);
  return engine::serving_configs(kept ? with_rope_of(model_, kept->served_config) : model_.config, folder_,
                                 {tokenizer_.get(), replaces_tokenizer_, original.get()},
                                 job.data.template_variables, stop_tokens_);
}

void ModelInputs::set_chat_template(std::string source) {
  tokenizer_->set_chat_template(std::move(source));
  replaces_template_ = true;
}

void ModelInputs::train_tokens(const std::vector<int32_t>& ids) {
  trained_tokens_ = ids;
  model_ = with_trained_tokens(model_, ids);
}

std::optional<InitialWeights> ModelInputs::open_weights(Reporter& reporter) const {
  if (source_.empty() || is_from_own_checkpoint_ || weights_) return weights_;
  InitialWeights weights = checkpoint_ ? open_saved_weights(checkpoint_, source_, model_, hub_, reporter)
                                       : open_stored_weights(source_, model_, hub_, reporter);
  if (adapter_) adapter_->check_base(source_, model_, weights);
  return weights_ = std::move(weights);
}

CarriedSource ModelInputs::open_carried(Reporter& reporter) const {
  if (source_.empty()) return {{.experts = model_.naming.experts}};
  if (checkpoint_ || is_from_own_checkpoint_) return open_saved_carried(folder_, model_, hub_, reporter);
  const models::Carried carried = open_weights(reporter).value().carried;
  return {carried, lasting_source(), carried.digest()};
}

std::map<std::string, std::string> ModelInputs::processor_files(Reporter& reporter) const {
  if (!model_.naming.is_wrapped()) return {};
  std::map<std::string, std::string> files = models::read_processor_files(
      is_on_hub() ? find_model_folder(source_, {.processor = true}, hub_, reporter) : folder_);
  if (!tokenizer_ || !(replaces_template_ || replaces_tokenizer_)) return files;

  files.erase(models::kTekkenName);  // Mistral's library would take both tokenizer and template from it

  // A processor prefers its own template to the tokenizer's, which the model is now trained with.
  const std::string trained = tokenizer_->chat_template("default").text;
  for (const char* name : {models::kProcessorTemplateName, "processor_config.json"}) {
    if (trained.empty() || !files.contains(name)) continue;
    Json config = Json::parse(files[name], (folder_ / name).string());
    if (member_at(config, "chat_template").is_null() || text_at(config, "chat_template") == trained) continue;
    config.set("chat_template", trained);
    files[name] = config.dump(2) + '\n';
  }
  return files;
}

models::ReadParameter ModelInputs::initial_weights(const Job& job,
                                                   const std::optional<InitialWeights>& weights) const {
  const models::ReadParameter drawn = [seed = job.seed, threads = thread_count(job)](
                                          const models::Parameter& parameter, int64_t first,
                                          std::span<float> values) {
    draw_weights(parameter, seed, first, values, threads);
  };
  return [this, drawn, base = weights ? weights->read : drawn](const models::Parameter& parameter,
                                                               int64_t first, std::span<float> values) {
    if (parameter.name.ends_with(models::kTokenRows))
      return read_token_rows(model_, adapter_ ? &*adapter_ : nullptr, base, parameter, first, values);
    if (parameter.is_adapter && adapter_) return adapter_->read(parameter, first, values);
    (parameter.is_adapter ? drawn : base)(parameter, first, values);
  };
}

std::string ModelInputs::lasting_source() const {
  return !source_.empty() && path_exists(source_) ? job::absolute_path(source_).string() : source_;
}

std::string ModelInputs::describe() const {
  std::string tuning;
  for (const std::string& part : {describe_quantization(model_), describe_tuning(model_)}) {
    if (!part.empty()) tuning += "; " + part;
  }
  const std::string experts =
      model_.routers.empty() ? ""
                             : fmt::format(", {} of them with {} experts, and {} parameters for each token",
                                           model_.routers.size(), model_.routers.front().experts,
                                           format_count(model_.active_parameter_count()));
  return fmt::format("{}, {} parameters, {} of width {}{}, from {}{}", model_.family,
                     format_count(model_.parameter_count()), count_of(model_.layers, "layer"), model_.width,
                     experts, source_.empty() ? "random weights" : source_, tuning);
}

int64_t resolve_sequence_length(const Job& job, const Model& model, Reporter& reporter) {
  const int64_t length = job.data.sequence_length.value_or(std::min<int64_t>(1024, model.max_positions));
  if (length <= model.max_positions) return length;
  const std::string key = job.locate("data.sequence_length");
  if (model.ropes.empty() || !model.architecture->position_embedding.empty()) {
    throw InputError("{} is {}, but the model has only {} positions. Use {} or less.", key, length,
                     model.max_positions, model.max_positions);
  }
  const std::string excess =
      fmt::format("{} is {}, beyond the model's {} positions", key, length, model.max_positions);
  if (length > model.resumed_length)
    throw InputError("{}. {} Or use {} or less.", excess, advise_on_positions(job, model, length),
                     model.max_positions);
  reporter.notice(excess + ". The run began so, and goes on.");
  return length;
}

int thread_count(const Job& job) {
  return job.threads ? static_cast<int>(*job.threads) : usable_cores();
}

}  // namespace strata::engine
