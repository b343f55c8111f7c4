#include "checkpoint/search.h"

#include <algorithm>
#include <set>

#include "checkpoint/folder.h"
#include "checkpoint/remote_copies.h"
#include "checkpoint/together.h"
#include "core/access_error.h"

namespace strata::checkpoint {

namespace fs = std::filesystem;

Search::Search(Storage storage, RankGroup& ranks, Reporter& reporter)
    : storage_(std::move(storage)), ranks_(ranks), reporter_(reporter) {
  together(ranks, [&] {
    for (const Level level : kLevels) {
      for (const fs::path& shelf : storage_.shelves(level)) {
        // Anyone can write to the root of these.
        if (level != Level::run)
          storage_.files->make_folder(shelf.parent_path().parent_path(), FileSystem::Privacy::own);
        for (const int64_t step : list_steps(*storage_.files, shelf)) {
          if (level == Level::run || !storage_.is_abandoned(shelf / name_of_step(step)))
            places_.push_back({level, step, shelf / name_of_step(step)});
        }
        // Hosts rename theirs one by one, but only once all are complete.
        for (const int64_t step : list_steps(*storage_.files, shelf, kPartialSuffix)) {
          if (level != Level::run)
            places_.push_back({level, step, (shelf / name_of_step(step)) += kPartialSuffix, false});
        }
      }
    }
  });
  agree_on_steps();
}

// A checkpoint may have any name, so its place in the list stands for its step.
Search::Search(Storage storage, const fs::path& path, RankGroup& ranks, Reporter& reporter)
    : storage_(std::move(storage)), ranks_(ranks), reporter_(reporter), is_own_(false) {
  together(ranks, [&] {
    newest_at(*storage_.files, path);
    for (const fs::path& folder : checkpoints_at(*storage_.files, path))
      places_.push_back({Level::run, -std::ssize(places_), folder});
  });
  agree_on_steps();
}

void Search::agree_on_steps() {
  std::vector<int64_t> own;
  for (const Place& place : places_) {
    if (place.is_committed) own.push_back(place.step);
  }
  std::set<int64_t> all;
  for (const std::string& theirs : ranks_.all_gather(pack(own))) {
    for (const int64_t step : unpack<int64_t>(theirs)) all.insert(step);
  }
  steps_.assign(all.begin(), all.end());
}

std::vector<fs::path> Search::folders() const {
  std::vector<fs::path> folders;
  for (const Place& place : places_) {
    if (place.step == steps_.back()) folders.push_back(place.folder);
  }
  return folders;
}

const Manifest* Search::current() {
  while (!manifest_ && !steps_.empty()) {
    std::string fault = open_newest();
    if (fault.empty()) fault = find_holders();
    if (!fault.empty()) reject(fault);
  }
  if (manifest_ || faults_.empty()) return manifest_.get();
  throw NoneUsable(
      "There are checkpoints, but none is usable, and starting over would lose the run:\n{}Restore one, or "
      "start a new run with output=FOLDER.",
      faults_);
}

std::string Search::describe() const {
  return level_ == Level::run && !folders().empty() ? folders().back().string()
                                                    : std::string(name_of(level_));
}

// Gives the fault, if no rank has a sound manifest.
std::string Search::open_newest() {
  std::string bytes, fault;
  Level level = Level::run;
  together(ranks_, [&] {
    for (const Place& place : places_) {
      if (place.step != steps_.back() || !place.is_committed || !storage_.leads(ranks_.rank(), place.level))
        continue;
      const fs::path path = place.folder / kManifestName;
      try {
        std::string read = storage_.files->read_file(path, kMostManifestBytes);
        const Manifest manifest = decode(read, path.string());
        if (is_own_ && manifest.progress.step != place.step)
          throw Error("{}: it is of step {}.", path.string(), manifest.progress.step);
        bytes = std::move(read);
        level = place.level;
        return;
      } catch (const NewerFormat&) {
        throw;
      } catch (const AccessError& error) {
        throw Error("{}", error.what());
      } catch (const Error& error) {
        if (fault.empty()) fault = error.what();
      }
    }
  });
  bytes = ranks_.first_given(bytes.empty() ? "" : bytes + static_cast<char>(level));
  if (bytes.empty()) {
    fault = ranks_.first_given(fault);
    return fault.empty() ? "The first rank does not see a checkpoint that others do." : fault;
  }
  level_ = static_cast<Level>(bytes.back());
  bytes.pop_back();
  manifest_ = std::make_shared<Manifest>(decode_unchecked(bytes, "the first rank's manifest"));
  return "";
}

// Gives the fault, if no rank sees some file.
std::string Search::find_holders() {
  const std::vector<StoredFile>& files = manifest_->files;
  std::vector<Range> seen;
  together(ranks_, [&] {
    if (!storage_.leads(ranks_.rank(), Level::local)) return;
    std::set<std::string> names;
    for (const fs::path& folder : folders()) {
      for (std::string& name : storage_.files->list(folder)) names.insert(std::move(name));
    }
    for (int64_t file = 0; file < std::ssize(files); ++file) {
      if (!names.contains(files[file].name)) continue;
      if (seen.empty() || seen.back().end() != file) seen.push_back({file, 0});
      ++seen.back().count;
    }
  });
  const std::string of_host = ranks_.subset(storage_.ranks_on_host_of(ranks_.rank()))->from_first(pack(seen));
  seen_files_.clear();
  std::vector<Range> all;
  for (const std::string& theirs : ranks_.all_gather(of_host)) {
    const std::vector<Range>& runs = seen_files_.emplace_back(unpack<Range>(theirs));
    all.insert(all.end(), runs.begin(), runs.end());
  }
  std::ranges::sort(all, {}, &Range::first);
  int64_t unseen = 0;
  for (const Range run : all) unseen = run.holds(unseen) ? run.end() : unseen;
  if (unseen == std::ssize(files)) return "";
  const std::vector<fs::path> own = folders();
  return ranks_.first_given(own.empty() ? "" : (own.back() / files[unseen].name).string()) +
         ": the file is missing.";
}

std::vector<int> Search::holders_elsewhere(int64_t file) const {
  std::vector<int> holders;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (storage_.hosts[rank] != storage_.hosts[ranks_.rank()] &&
        std::ranges::any_of(seen_files_[rank], [&](Range run) { return run.holds(file); }))
      holders.push_back(rank);
  }
  return holders;
}

void Search::reject(const std::string& fault) {
  steps_.pop_back();
  manifest_.reset();
  faults_ += "  " + fault + '\n';
  if (!steps_.empty())
    reporter_.notice(fault + " That checkpoint is unusable, so the one before it is tried.");
}

bool Search::load(const std::function<void(Reader&)>& read) {
  STRATA_CHECK(manifest_ != nullptr);
  const auto manifest = std::make_shared<Manifest>(*manifest_);
  RemoteCopies remote(ranks_, *manifest, {*storage_.files, *manifest, folders(), storage_.engine},
                      [&](int64_t file) { return holders_elsewhere(file); });
  auto source =
      std::make_unique<BlockSource>(*storage_.files, *manifest, folders(), storage_.engine,
                                    [&](std::span<BlockRequest> requests) { remote.fetch(requests); });
  const std::string& mended = source->mended_fault();
  Reader reader(manifest, std::move(source), ranks_.rank());
  std::string fault;
  try {
    read(reader);
  } catch (const InputError& error) {
    fault = error.what();
  }
  remote.finish();

  fault = ranks_.first_given(fault);
  if (!fault.empty()) {
    reject(fault);
  } else if (const std::string text = ranks_.first_given(mended); !text.empty()) {
    reporter_.notice(text + " Another copy of it is used.");
  }
  return fault.empty();
}

}  // namespace strata::checkpoint
