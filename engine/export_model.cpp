#include "engine/export_model.h"

#include "core/file.h"
#include "engine/checkpoints/saved_model.h"
#include "models/build_model.h"
#include "models/files/adapter.h"

namespace strata::engine {

DType settle_export_dtype(const Job& resolved, const std::optional<InitialWeights>& weights,
                          const checkpoint::Manifest* earlier) {
  if (resolved.export_.dtype) return *resolved.export_.dtype;
  // What stands for the source in a run that goes on may have another dtype, or no weights.
  const checkpoint::SavedSetting* before =
      earlier != nullptr ? earlier->find_setting("export.dtype") : nullptr;
  const DType source = before != nullptr && before->was_auto ? export_dtype_of(*earlier)
                       : weights                             ? weights->stored_dtype
                                                             : DType::f32;
  return lossless_dtype(source, resolved.train.precision.value(), resolved.model.lora.has_value());
}

void export_model(const Job& job, const ModelInputs& inputs, DType dtype, RunBase& base,
                  const models::ReadParameter& trained, RunFolder& folder, Reporter& reporter) {
  const Model& model = inputs.model();
  const models::ReadParameter frozen = base.frozen_weights(trained, reporter);
  const auto save_small_files = [&](const std::filesystem::path& path) {
    write_file_atomically(path / "generation_config.json", base.configs().generation.dump(2) + '\n');
    if (inputs.tokenizer() != nullptr) inputs.tokenizer()->save(path);
    base.rest().save_processor_files(path);
  };
  models::ReadParameter read = [&](const models::Parameter& parameter, int64_t first,
                                   std::span<float> values) {
    (!parameter.is_adapter && model.tuning.freezes(parameter.name) ? frozen : trained)(parameter, first,
                                                                                       values);
  };
  if (const std::optional<models::Lora>& lora = model.tuning.lora) {
    folder.publish(RunFolder::kAdapter, [&](const std::filesystem::path& path) {
      write_adapter(path, *lora, {base.name(), base.digest(), model.tuning.nf4}, model.parameters(), trained,
                    model.naming);
      save_small_files(path);
    });
    if (!job.export_.merge) {
      if (const std::filesystem::path earlier = folder.path() / "model"; path_exists(earlier))
        reporter.notice(fmt::format(
            "{} is of an earlier step, and stays as it is, since export.merge is false.", earlier.string()));
      return;
    }
    read = models::merge_adapters(model.parameters(), *lora, read);
  }
  // In the plain model's order, whatever is frozen.
  folder.publish(RunFolder::kModel, [&](const std::filesystem::path& path) {
    const DType written = models::write_model(path,
                                              {.config = base.configs().model,
                                               .parameters = models::tune_model(model, {}).parameters(),
                                               .dtype = dtype,
                                               .carried = base.rest().carried(),
                                               .config_use = model.config_use},
                                              read);
    if (written != dtype)
      reporter.notice(fmt::format("Some weights are too large for {}, so the model is saved in {}.",
                                  name_of(dtype), name_of(written)));
    save_small_files(path);
  });
}

}  // namespace strata::engine
