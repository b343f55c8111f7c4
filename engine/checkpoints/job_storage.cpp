#include "engine/checkpoints/job_storage.h"

#include "core/file.h"
#include "job/paths.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;
using checkpoint::Level;

fs::path canonical_output(const Job& job) {
  std::error_code unreadable;
  fs::path folder = fs::weakly_canonical(job::absolute_path(job.output), unreadable);
  if (unreadable) folder = job::absolute_path(job.output);
  return folder.has_filename() ? folder : folder.parent_path();
}

// A folder that is not there may have been renamed, or lie on a disk that this job does not see. It has been
// removed only if its parent can be read, and has the run under no name.
bool can_go_on(const fs::path& folder, const std::string& id) {
  std::error_code error;
  for (fs::directory_iterator entry(folder.parent_path(), error), end; !error && entry != end;
       entry.increment(error)) {
    const std::optional<RunRecord> record = RunRecord::of(entry->path());
    if (record && record->id == id && !record->is_finished) return true;
    if (!record && entry->path() == folder && path_exists(folder / RunRecord::kName)) return true;
  }
  return static_cast<bool>(error);
}

}  // namespace

checkpoint::Storage open_storage(const Job& job, const RunRecord& record, const Environment& environment,
                                 Ranks& ranks) {
  const auto of_first = [&](const std::string& text) { return ranks.group().from_first(text); };
  checkpoint::Storage storage = {
      .files = environment.file_system != nullptr ? environment.file_system : &real_file_system(),
      .engine = job.offload.io.value_or(IoEngine::io_uring),
      .run_folder = of_first(canonical_output(job)),
      .run_id = of_first(record.id),
      .memory_root = environment.shared_memory_folder,
      .local_root = job.checkpoint.local_path,
      .hosts = {},
      .starts = unpack<int64_t>(of_first(pack(record.starts)))};
  for (int rank = 0; rank < ranks.size(); ++rank) storage.hosts.push_back(ranks.host_of(rank));
  for (size_t left = ranks.of_first(record.local_paths.size()); left > 0; --left) {
    const fs::path root = of_first(ranks.is_first() ? record.local_paths[left - 1] : "");
    if (storage.local_root.empty() || root != job::absolute_path(storage.local_root))
      storage.former_local_roots.push_back(root);
  }

  ranks.together([&] {
    if (!storage.leads(ranks.rank(), Level::local)) return;
    if (job.checkpoint.memory_every.is_on()) checkpoint::sweep(storage, Level::memory, can_go_on);
    if (job.checkpoint.local_interval().is_on()) checkpoint::sweep(storage, Level::local, can_go_on);
  });
  return storage;
}

}  // namespace strata::engine
