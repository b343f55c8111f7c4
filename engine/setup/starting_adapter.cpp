#include "engine/setup/starting_adapter.h"

#include <algorithm>
#include <utility>

#include "core/file.h"
#include "core/text.h"
#include "engine/folder/run_record.h"
#include "engine/setup/model_source.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

void check_is_adapter(const std::string& key, const fs::path& folder) {
  if (path_exists(folder / models::kAdapterConfigName)) return;
  const std::string way_out = path_exists(folder / "adapter") ? "Use " + (folder / "adapter").string()
                              : checkpoint_named(folder)
                                  ? "Make an adapter of that checkpoint with 'strata ckpt export --to peft'"
                                  : "Name a folder that PEFT or Strata has saved an adapter in";
  throw InputError("{} starts from {}, which has no {}. {}.", key, quote(folder.string()),
                   models::kAdapterConfigName, way_out);
}

// Whether `source` is the merged model or a checkpoint of the run that wrote `adapter`.
bool is_result_of_same_run(const fs::path& source, const fs::path& adapter) {
  std::error_code absent;
  const fs::path run = fs::canonical(adapter, absent).parent_path(), model = fs::canonical(source, absent);
  return path_exists(run / RunRecord::kName) &&
         (model == run / "model" || model.parent_path() == run / "checkpoints");
}

}  // namespace

StartingAdapter::StartingAdapter(const Job& job, bool resumes)
    : key_(job.locate("model.lora")), folder_(job.model.lora.value().from) {
  if (const auto own = resumes && !path_exists(folder_) ? own_checkpoint(job) : std::nullopt) {
    checkpoint::Reader reader(real_file_system(), *own);
    if (const std::optional<SavedTuning> saved = tuning_in(reader, *own); saved && saved->tuning.lora) {
      folder_ = *own;
      stored_.lora = *saved->tuning.lora;
      stored_.base.nf4 = saved->tuning.nf4;
      return;
    }
  }
  check_is_adapter(key_, folder_);
  stored_ = models::open_adapter(folder_);
}

std::string StartingAdapter::tokenizer_folder() const {
  if (path_exists(folder_ / "tokenizer.json")) return folder_;
  for (const char* name : {"tokenizer_config.json", "chat_template.jinja"}) {
    if (!path_exists(folder_ / name)) continue;
    throw InputError(
        "{} starts from {}, which has its own {} but no tokenizer.json. Save its tokenizer there again with "
        "`AutoTokenizer`, or set model.tokenizer.",
        key_, quote(folder_.string()), name);
  }
  return "";
}

void StartingAdapter::respell(const models::FileNaming& naming) {
  for (std::string& target : stored_.lora.targets) target = naming.plain(target).value_or(target);
  for (auto* by_module : {&stored_.lora.tokens, &stored_.token_order}) {
    for (auto& [module, ids] : std::exchange(*by_module, {}))
      by_module->emplace(naming.plain(module).value_or(module), std::move(ids));
  }
}

void StartingAdapter::match(const Model& model) {
  width_ = model.width;
  if (stored_.files.empty()) return;
  models::FileNaming naming = {.spellings = model.naming.spellings, .experts = model.naming.experts};
  if (model.architecture->tied && !stored_.token_order.empty()) {
    naming.tied_copy = "lm_head" + std::string(models::kTokenRows);
    naming.tied_source = model.architecture->token_embedding + std::string(models::kTokenRows);
  }
  weights_.emplace(folder_, std::move(stored_.files), model.trained_parameters(), naming);
}

void StartingAdapter::check_base(const std::string& source, const Model& model,
                                 InitialWeights& weights) const {
  if (!weights_) return;
  // Only Strata's adapters have a digest, and not those of version 0.1.
  if (!stored_.base.digest.empty()) weights.digest = weights_digest(model, weights.read);
  const bool is_merged = is_result_of_same_run(source, folder_);
  if (stored_.base.digest.empty() ? !is_merged : weights.digest == stored_.base.digest) return;
  if (is_merged) {
    throw InputError(
        "{} starts from {}, which is merged into model.from, {}, already. Use its base, model.from={}, or "
        "remove model.lora.from.",
        key_, quote(folder_.string()), quote(source), stored_.base.name);
  }
  throw InputError(
      "{} starts from {}, which was trained on other weights than those of model.from, {}. Use its base, as "
      "{} was then. To apply it to another on purpose, remove its {}.",
      key_, quote(folder_.string()), quote(source), quote(stored_.base.name), models::kAdapterBaseName);
}

void StartingAdapter::read(const models::Parameter& parameter, int64_t first, std::span<float> values) const {
  if (!weights_) return std::fill(values.begin(), values.end(), 0.0F);  // until the checkpoint is restored
  weights_->read(parameter, first, values);
}

bool StartingAdapter::read_row(const std::string& module, int32_t id, int64_t column,
                               std::span<float> values) const {
  const auto order = stored_.token_order.find(module);
  if (order == stored_.token_order.end()) return false;
  const std::vector<int32_t>& ids = order->second;
  const auto row = std::ranges::find(ids, id);
  if (row == ids.end()) return false;
  read({module + std::string(models::kTokenRows), {std::ssize(ids), width_}},
       (row - ids.begin()) * width_ + column, values);
  return true;
}

}  // namespace strata::engine
