#include "checkpoint/level_writer.h"

#include <algorithm>
#include <set>

#include "checkpoint/folder.h"
#include "checkpoint/together.h"
#include "core/access_error.h"

namespace strata::checkpoint {

namespace fs = std::filesystem;

LevelWriter::LevelWriter(const Storage& storage, const Contents& contents, Level level, int64_t keep,
                         std::unique_ptr<RankGroup> ranks)
    : storage_(storage),
      contents_(contents),
      files_(*storage.files),
      level_(level),
      keep_(keep),
      ranks_(std::move(ranks)),
      leads_(storage.leads(ranks_->rank(), level)),
      shelf_(storage.home(level)),
      kept_files_{{ranks_->rank(), contents.file_bytes}},
      shelf_file_bytes_(contents.all_bytes),
      transfers_(storage.engine) {
  if (level == Level::run) return;
  together(*ranks_, [&] {
    try {
      if (leads_) claimed_.emplace(storage, level);
    } catch (const Error& error) {
      throw InputError(
          "{} So {} cannot hold checkpoints. {}.", error.what(), name_of(level),
          level == Level::local ? "Choose another checkpoint.local_path" : "Set checkpoint.memory_every=0");
    }
  });
  if (level == Level::local && storage.partner_of(0) >= 0) meet_partners();
  const std::unique_ptr<RankGroup> host = ranks_->subset(storage.ranks_on_host_of(ranks_->rank()));
  shelf_ /= host->from_first(leads_ ? claimed_->path().filename().native() : "");
  int64_t own_bytes = 0;
  for (const auto& [rank, bytes] : kept_files_) own_bytes += bytes;
  shelf_file_bytes_ = host->sum(own_bytes);
}

// Each rank tells its partner the size of its file.
void LevelWriter::meet_partners() {
  const auto message_of = [&](int rank) {
    return as_message(std::as_writable_bytes(std::span(&kept_files_[rank], 1)));
  };
  std::vector<Receive> receives;
  for (int rank = 0; rank < ranks_->size(); ++rank) {
    if (partners_.emplace_back(storage_.partner_of(rank)) == ranks_->rank())
      receives.push_back({message_of(rank), rank});
  }
  const Send send = {message_of(ranks_->rank()), partners_[ranks_->rank()]};
  ranks_->transfer({&send, 1}, receives, "the meeting with a partner for checkpoints");
}

fs::path LevelWriter::path_of(int64_t step) const {
  return shelf_ / name_of_step(step);
}

fs::path LevelWriter::partial_path_of(int64_t step) const {
  return path_of(step) += kPartialSuffix;
}

int64_t LevelWriter::bytes_to_come() const {
  if (!leads_) return 0;
  int64_t each = shelf_file_bytes_;
  for (const auto& [name, bytes] : contents_.attachments) each += std::ssize(bytes);
  if (level_ != Level::run) return std::max(each * kGenerations - bytes_on_shelf(files_, shelf_), int64_t{0});
  // By their manifests, since here lie the files of all ranks.
  int64_t held = 0;
  for (const int64_t step : list_steps(files_, shelf_)) {
    const std::optional<Manifest> manifest = manifest_of(step);
    if (manifest && !manifest->is_milestone) held += manifest->bytes();
  }
  return std::max(each * (keep_ + 1) - held, each);  // none is pruned before a new one is complete
}

std::unique_ptr<OpenFile> LevelWriter::open_file(int64_t step, int rank, int64_t bytes) {
  std::unique_ptr<OpenFile> file = files_.open_to_write(partial_path_of(step) / name_of_rank_file(rank));
  file->resize(bytes);
  return file;
}

// Overwriting a file in shared memory costs a fraction of making one.
void LevelWriter::recycle_oldest(const fs::path& partial) {
  const std::vector<int64_t> steps = list_steps(files_, shelf_);
  if (steps.size() < kGenerations) return;
  files_.rename(path_of(steps.back()), partial);
  files_.sync_folder(shelf_);
  std::set<std::string> reused;
  const auto is_here = [&](int rank) { return storage_.hosts[rank] == storage_.hosts[ranks_->rank()]; };
  for (int rank = 0; rank < ranks_->size(); ++rank) {
    if (is_here(rank) || (!partners_.empty() && is_here(partners_[rank])))
      reused.insert(name_of_rank_file(rank));
  }
  for (const std::string& name : files_.list(partial)) {
    if (!reused.contains(name)) files_.remove_all(partial / name);
  }
}

std::unique_ptr<OpenFile> LevelWriter::begin(int64_t step) {
  together(*ranks_, [&] {
    if (!leads_) return;
    files_.make_folders(shelf_);
    files_.remove_all(partial_path_of(step));
    if (level_ != Level::run) recycle_oldest(partial_path_of(step));
    files_.make_folder(partial_path_of(step), FileSystem::Privacy::usual);
    if (level_ != Level::run) files_.sync_folder(shelf_);  // it counts once any host has renamed its own
  });
  std::unique_ptr<OpenFile> file;
  together(*ranks_, [&] { file = open_file(step, ranks_->rank(), contents_.file_bytes); });
  return file;
}

void LevelWriter::copy(const fs::path& source, OpenFile* file) {
  together(*ranks_, [&] {
    const std::unique_ptr<OpenFile> from = files_.open(source / file->path().filename());
    const int64_t bytes = contents_.file_bytes;
    for (int64_t done = 0; done < bytes; done += kBufferBytes) {
      const std::span<std::byte> memory = buffer_.bytes().first(std::min(kBufferBytes, bytes - done));
      transfers_.run(IoDirection::read, {from.get(), done, memory});
      transfers_.run(IoDirection::write, {file, done, memory});
    }
    file->sync();
  });
}

// In each round a rank sends the next stretch of its file, and receives one from each rank that it stands in
// for. One whose disk fails goes on with the rounds, so that nobody waits for it.
void LevelWriter::exchange_with_partners(int64_t step) {
  struct Stream {
    int rank = 0;  // whose file it is
    std::unique_ptr<OpenFile> file;
  };
  const int own = ranks_->rank();
  std::vector<Stream> streams;
  int64_t most_streams = 1, longest = 0;
  std::vector<int> senders(ranks_->size());
  for (const int partner : partners_) most_streams = std::max<int64_t>(most_streams, ++senders[partner] + 1);
  for (const auto& [rank, bytes] : kept_files_) {
    streams.push_back({rank});
    longest = std::max(longest, bytes);
  }
  together(*ranks_, [&] {
    for (auto& [rank, file] : streams)
      file = rank == own ? files_.open(partial_path_of(step) / name_of_rank_file(own))
                         : open_file(step, rank, kept_files_[rank]);
  });

  std::exception_ptr failure;
  const auto attempt = [&](IoDirection direction, const std::vector<Transfer>& stretches) {
    try {
      for (size_t i = 0; !failure && i < stretches.size(); ++i) transfers_.run(direction, stretches[i]);
    } catch (const Error&) {
      failure = std::current_exception();
    }
  };
  const int64_t stretch_bytes = kBufferBytes / most_streams / kIoBlockBytes * kIoBlockBytes;
  const int partner = partners_[own];
  for (int64_t done = 0; done < longest; done += stretch_bytes) {
    std::vector<Transfer> reads, writes;
    std::vector<Send> sends;
    std::vector<Receive> receives;
    for (size_t i = 0; i < streams.size(); ++i) {
      const int64_t bytes = std::min(stretch_bytes, kept_files_[streams[i].rank] - done);
      if (bytes <= 0) continue;
      const std::span<std::byte> memory = buffer_.bytes().subspan(i * stretch_bytes, bytes);
      (streams[i].rank == own ? reads : writes).push_back({streams[i].file.get(), done, memory});
      if (streams[i].rank == own) sends.push_back({as_message(memory), partner});
      if (streams[i].rank != own) receives.push_back({as_message(memory), streams[i].rank});
    }
    attempt(IoDirection::read, reads);
    ranks_->transfer(sends, receives, "the copy of a checkpoint to a partner");
    attempt(IoDirection::write, writes);
  }
  together(*ranks_, [&] {
    if (failure) std::rethrow_exception(failure);
    for (const auto& [rank, file] : streams) {
      if (rank != own) file->sync();
    }
  });
}

void LevelWriter::commit(int64_t step, const std::string& manifest,
                         const std::function<void()>& before_rename) {
  if (!partners_.empty()) exchange_with_partners(step);
  const fs::path partial = partial_path_of(step);
  together(*ranks_, [&] {
    if (leads_) {
      for (const auto& [name, bytes] : contents_.attachments) files_.write_file(partial / name, bytes);
      files_.write_file(partial / kManifestName, manifest);
    }
    if (storage_.leads(ranks_->rank(), Level::local)) files_.sync_folder(partial);
    if (ranks_->rank() == 0 && before_rename) before_rename();
  });
  together(*ranks_, [&] {
    if (!leads_) return;
    files_.rename(partial, path_of(step));
    files_.sync_folder(shelf_);
  });
}

// Nothing if it is damaged. One that cannot be opened for now may be a milestone, so that is an error.
std::optional<Manifest> LevelWriter::manifest_of(int64_t step) const {
  try {
    return read_manifest(files_, path_of(step));
  } catch (const AccessError&) {
    throw;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// What someone else has put into a checkpoint outlives it.
void LevelWriter::rescue_foreign_files(int64_t step, const Manifest& manifest) {
  const fs::path rescued = path_of(step) += ".kept";
  for (const std::string& name : files_.list(path_of(step))) {
    if (name == kManifestName || manifest.find_file(name) != nullptr) continue;
    files_.make_folder(rescued, FileSystem::Privacy::usual);
    files_.rename(path_of(step) / name, rescued / name);
  }
}

// A checkpoint loses its name before any of its files.
std::string LevelWriter::prune() {
  if (level_ != Level::run || !leads_ || keep_ == 0) return "";
  try {
    const std::vector<int64_t> steps = list_steps(files_, shelf_);
    for (int64_t index = std::ssize(steps) - 1; index >= keep_; --index) {
      if (milestones_.contains(steps[index])) continue;
      if (const std::optional<Manifest> manifest = manifest_of(steps[index])) {
        if (manifest->is_milestone) {
          milestones_.insert(steps[index]);
          continue;
        }
        rescue_foreign_files(steps[index], *manifest);
      }
      files_.rename(path_of(steps[index]), partial_path_of(steps[index]));
      files_.sync_folder(shelf_);
      files_.remove_all(partial_path_of(steps[index]));
    }
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

void LevelWriter::discard(int64_t step) {
  try {
    if (leads_) files_.remove_all(partial_path_of(step));
  } catch (const Error&) {
    return;  // the next start removes it
  }
}

}  // namespace strata::checkpoint
