#include <algorithm>

#include "checkpoint/folder.h"
#include "core/file.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "data/chat/chat_template.h"
#include "engine/checkpoints/export.h"
#include "engine/checkpoints/saved_model.h"
#include "engine/checkpoints/tools.h"
#include "engine/setup/carried_record.h"
#include "engine/setup/model_source.h"
#include "engine/setup/stop_tokens.h"
#include "engine/setup/stored_weights.h"
#include "models/build_model.h"
#include "models/files/adapter.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

// The checkpoints of version 0.1 have the configs of the run's base, which lack the end of a turn, and
// may have the ids of a tokenizer that the run replaced.
ServingConfigs name_stop_tokens(const checkpoint::Manifest& manifest, const Json& config,
                                const fs::path& folder) {
  const std::unique_ptr<data::Tokenizer> tokenizer =
      path_exists(folder / "tokenizer.json") ? data::load_tokenizer(folder) : nullptr;
  const bool has_other_ids = tokenizer && manifest.value_of("model.tokenizer").value_or("null") != "null" &&
                             tokenizer->end_of_sequence() &&
                             std::ranges::count(serving_configs(config, folder, {}).stop_tokens(),
                                                tokenizer->end_of_sequence()) == 0;
  if (tokenizer) {  // those checkpoints also have the tokenizer's files as the base had them
    tokenizer->set_model_type(std::string(text_at(config, "model_type")));
    tokenizer->save(folder);
  }
  ServingConfigs configs = serving_configs(config, folder, {tokenizer.get(), has_other_ids});
  write_file_atomically(folder / "generation_config.json", configs.generation.dump(2) + '\n');
  return configs;
}

void write_hugging_face(const std::shared_ptr<checkpoint::Reader>& reader, const fs::path& source,
                        const ExportRequest& request, const fs::path& folder, const fs::path& out,
                        const Environment& environment, Reporter& reporter) {
  const checkpoint::Manifest& manifest = reader->manifest();
  const std::string config_name = (source / "config.json").string();
  const checkpoint::StoredFile* config = manifest.find_file("config.json");
  if (config == nullptr) throw InputError("{}: the manifest does not list it.", config_name);
  Reporter silent;  // what it says concerns training
  const Model model = models::build_model(Json::parse(reader->read(*config), config_name), config_name,
                                          models::ConfigOrigin::run, silent, environment.families);

  FileSystem& files = real_file_system();
  files.make_folder(folder, FileSystem::Privacy::usual);
  for (const checkpoint::StoredFile* file : attachments_in(manifest)) {
    const std::string contents = reader->read(*file);  // which verifies it
    if (file->name != kTuningName && file->name != kCarriedRecordName)
      files.write_file(folder / file->name, contents);
  }
  const ServingConfigs configs = name_stop_tokens(manifest, model.config, folder);
  if (request.format == ExportRequest::Format::peft) {
    const std::optional<SavedTuning> saved = tuning_in(*reader, source);
    if (!saved || !saved->tuning.lora)
      throw InputError("{}: --to peft needs a checkpoint of a LoRA run. Use --to hf.", source.string());
    const Model tuned = models::tune_model(model, saved->tuning);
    check_tensors(manifest, tuned.trained_parameters(), {checkpoint::kWeights}, source.string());
    files.remove(folder / "config.json");
    std::string base = saved->base;
    const std::optional<fs::path> kept = kept_base_beside(source);
    if (kept && manifest.value_of("model.from") == KeptBase::in(*kept).value().from) {
      base = *kept;
    } else if (checkpoint_named(base)) {
      // Version 0.1 kept no copy of such a base, and PEFT cannot load a checkpoint.
      export_checkpoint({.checkpoint = base, .out = folder / kKeptBaseName, .dtype = DType::f32}, environment,
                        reporter);
      base = out / kKeptBaseName;
    }
    write_adapter(folder, *saved->tuning.lora, {base, saved->base_digest, saved->tuning.nf4},
                  tuned.parameters(), weights_in(reader), model.naming);
    return files.sync_folder(folder);
  }
  const DType dtype = request.dtype.value_or(export_dtype_of(manifest));
  const DType written =
      write_model(folder,
                  {.config = configs.model,
                   .parameters = model.parameters(),
                   .dtype = dtype,
                   .carried = open_saved_carried(source, model, environment.hub, reporter).carried,
                   .config_use = model.config_use},
                  open_saved_weights(reader, source, model, environment.hub, reporter).read);
  if (written != dtype)
    reporter.notice(
        fmt::format("Some weights are too large for {}, so they stay {}.", name_of(dtype), name_of(written)));
  files.sync_folder(folder);
}

}  // namespace

fs::path export_checkpoint(const ExportRequest& request, const Environment& environment, Reporter& reporter) {
  FileSystem& files = real_file_system();
  const bool is_folder = request.format != ExportRequest::Format::hdf5;
  if (request.format != ExportRequest::Format::hugging_face && request.dtype)
    throw InputError("--dtype is for --to hf. The other formats hold fp32.");
  const fs::path source = checkpoint::newest_at(files, request.checkpoint);
  const auto reader = std::make_shared<checkpoint::Reader>(files, source);

  if (request.out.empty()) throw InputError("--out is empty. Name a new folder or file.");
  fs::path out = fs::absolute(request.out).lexically_normal();
  if (!out.has_filename()) out = out.parent_path();
  std::error_code unreadable;
  if (files.exists(out) && !(is_folder && fs::is_directory(out, unreadable) && fs::is_empty(out, unreadable)))
    throw InputError("--out is {}, which exists already. Choose another, or remove it.", quote(request.out));
  const fs::path partial = partial_export_path(out);
  files.make_folders(out.parent_path());
  remove_abandoned_exports(out);
  try {
    if (is_folder) {
      write_hugging_face(reader, source, request, partial, out, environment, reporter);
    } else {
      write_hdf5(*reader, partial);
      files.open(partial)->sync();
    }
  } catch (const std::exception&) {
    fs::remove_all(partial, unreadable);
    throw;
  }
  files.rename(partial, out);
  files.sync_folder(out.parent_path());
  return source;
}

}  // namespace strata::engine
