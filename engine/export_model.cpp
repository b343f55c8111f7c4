#include "engine/export_model.h"

#include "core/file.h"
#include "engine/checkpoints/saved_model.h"
#include "models/build_model.h"
#include "models/files/adapter.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

class Export : ExportParts {
 public:
  explicit Export(const ExportParts& parts) : ExportParts(parts) {}

  void write() {
    if (inputs.model().tuning.trains_all() && dtype != DType::f16) return write_together();
    collect_weights(engine, ranks.group(), [&](const models::ReadParameter& trained) {
      if (ranks.is_first()) write_alone(trained);
    });
  }

 private:
  // In the plain model's order, whatever is frozen.
  models::ModelExport describe_model() const {
    return {.config = base.configs().model,
            .parameters = models::tune_model(inputs.model(), {}).parameters(),
            .dtype = dtype,
            .shard_bytes = environment.shard_bytes.value_or(models::kShardBytes),
            .carried = base.rest().carried(),
            .config_use = inputs.model().config_use};
  }

  void save_small_files(const fs::path& path) const {
    write_file_atomically(path / "generation_config.json", base.configs().generation.dump(2) + '\n');
    if (inputs.tokenizer() != nullptr) inputs.tokenizer()->save(path);
    base.rest().save_processor_files(path);
  }

  // Only the first rank has opened the source's other tensors.
  void share_form(models::Carried& carried) const {
    carried.spelling = {ranks.group().from_first(carried.spelling.body),
                        ranks.group().from_first(carried.spelling.head)};
    carried.experts = ranks.of_first(carried.experts);
    std::vector<int64_t> sizes;
    sizes.reserve(carried.tensors.size());
    for (const models::CarriedTensor& tensor : carried.tensors) sizes.push_back(tensor.stored.bytes);
    sizes = unpack<int64_t>(ranks.group().from_first(pack(sizes)));
    if (ranks.is_first()) return;
    carried.tensors.clear();
    for (const int64_t bytes : sizes) carried.tensors.push_back({.stored = {.bytes = bytes}});
  }

  void write_together() {
    models::ModelExport model = describe_model();
    share_form(model.carried);
    const auto write_weights = [&](const fs::path& own_path) {
      const fs::path path = ranks.group().from_first(own_path.native());
      collect_weights(engine, ranks.group(), [&](const models::ReadParameter& read) {
        models::write_weights(path, model, read, {ranks.rank(), ranks.size()});
      });
    };
    if (folder == nullptr) return write_weights({});
    folder->publish(RunFolder::kModel, [&](const fs::path& path) {
      write_weights(path);
      models::write_configs(path, model);
      save_small_files(path);
    });
  }

  void write_alone(const models::ReadParameter& trained) {
    const Model& model = inputs.model();
    const models::ReadParameter frozen = base.frozen_weights(trained, reporter);
    models::ReadParameter read = [&](const models::Parameter& parameter, int64_t first,
                                     std::span<float> values) {
      (!parameter.is_adapter && model.tuning.freezes(parameter.name) ? frozen : trained)(parameter, first,
                                                                                         values);
    };
    if (const std::optional<models::Lora>& lora = model.tuning.lora) {
      folder->publish(RunFolder::kAdapter, [&](const fs::path& path) {
        write_adapter(path, *lora, {base.name(), base.digest(), model.tuning.nf4}, model.parameters(),
                      trained, model.naming);
        save_small_files(path);
      });
      if (!job.export_.merge) {
        if (const fs::path earlier = folder->path() / "model"; path_exists(earlier))
          reporter.notice(
              fmt::format("{} is of an earlier step, and stays as it is, since export.merge is false.",
                          earlier.string()));
        return;
      }
      read = models::merge_adapters(model.parameters(), *lora, read);
    }
    folder->publish(RunFolder::kModel, [&](const fs::path& path) {
      if (const DType written = models::write_model(path, describe_model(), read); written != dtype)
        reporter.notice(fmt::format("Some weights are too large for {}, so the model is saved in {}.",
                                    name_of(dtype), name_of(written)));
      save_small_files(path);
    });
  }
};

}  // namespace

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

void export_model(const ExportParts& parts) {
  Export(parts).write();
}

}  // namespace strata::engine
