#include "engine/folder_rest.h"

#include <algorithm>

#include "core/text.h"
#include "engine/checkpoints/saved_model.h"

namespace strata::engine {

FolderRest::FolderRest(const Job& job, const ModelInputs& inputs, const checkpoint::Manifest* earlier,
                       Ranks& ranks)
    : copy_(job.output / kCarriedCopyName) {
  ranks.together([&] {
    if (!ranks.is_first()) return;
    source_ = inputs.open_carried(ranks.reporter());
    processor_files_ = inputs.processor_files(ranks.reporter());
    if (earlier != nullptr && ModelIdentity::parse(earlier->identity.model).carried_digest != digest() &&
        std::ranges::count(job.checkpoint.allow_changes, "model") == 0) {
      throw InputError(
          "{} is {}, but the checkpoint of step {} is of a model with other carried tensors, such as a "
          "vision "
          "tower's. Put back the folder that the run started from, start a new run with output=FOLDER, or go "
          "on all the same with 'checkpoint.allow_changes=[model]'.",
          job.locate("model.from"), quote(job.model.from), earlier->progress.step);
    }
    is_kept_ = digest().empty() || use_carried_copy(copy_, source_);
  });
  source_.digest = ranks.group().from_first(source_.digest);
}

void FolderRest::keep() {
  if (is_kept_) return;
  const std::filesystem::path partial = std::filesystem::path(copy_) += ".partial";
  models::write_carried(partial, carried());
  real_file_system().rename(partial, copy_);
  real_file_system().sync_folder(copy_.parent_path());
  is_kept_ = use_carried_copy(copy_, source_);
  if (!is_kept_) throw Error("{} changed while it was copied. Run the command again.", source_.origin);
}

void FolderRest::save_processor_files(const std::filesystem::path& folder) const {
  for (const auto& [name, contents] : processor_files_) write_file_atomically(folder / name, contents);
}

std::map<std::string, std::string> FolderRest::attachments() const {
  std::map<std::string, std::string> files = processor_files_;
  if (std::string record = to_text(source_); !record.empty()) files[kCarriedRecordName] = std::move(record);
  return files;
}

}  // namespace strata::engine
