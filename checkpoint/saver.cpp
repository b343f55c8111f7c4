#include "checkpoint/saver.h"

#include <algorithm>
#include <chrono>

#include "checkpoint/index.h"
#include "checkpoint/together.h"
#include "core/io/checksum.h"
#include "core/text.h"

namespace strata::checkpoint {
namespace {

using Clock = std::chrono::steady_clock;

StoredFile describe(const std::string& name, std::string_view contents) {
  StoredFile file = {name};
  for (size_t done = 0; done < contents.size(); done += kBlockBytes) {
    const std::string_view block = contents.substr(done, kBlockBytes);
    file.blocks.push_back({file.bytes(), std::ssize(block), checksum(std::as_bytes(std::span(block)))});
  }
  return file;
}

}  // namespace

Saver::Saver(Storage storage, RankGroup& ranks, Share share, SaverOptions options)
    : storage_(std::move(storage)), ranks_(ranks), share_(std::move(share)), options_(std::move(options)) {
  contents_.attachments = hand_out(std::move(options_.attachments));
  const Manifest own = share_.manifest(ranks.rank());
  if (ranks.size() == 1) {
    skeleton_ = own;
  } else {
    skeleton_ = {.ranks = ranks.size(),
                 .tensors = list_tensors(share_, ranks),
                 .index_bytes = ranks.max(index_bytes_for(std::ssize(encode(own))))};
    for (int rank = 0; rank < ranks.size(); ++rank) skeleton_.files.push_back({name_of_rank_file(rank)});
  }
  contents_.file_bytes = skeleton_.index_bytes + share_.file().bytes();
  contents_.all_bytes = ranks.sum(contents_.file_bytes);
  if (ranks.size() > 1) skeleton_.rank_bytes = contents_.all_bytes;
  together(ranks, [&] {
    if (ranks.rank() != 0) return;
    for (const auto& [name, bytes] : contents_.attachments) skeleton_.files.push_back(describe(name, bytes));
    check(skeleton_, "The job's checkpoints");
    encode(skeleton_);  // which has a limit
  });
  for (const Level level : kLevels) {
    if (options_.levels[level])
      lanes_[level].writer.emplace(storage_, contents_, level, options_.keep, ranks.split(0, ranks.rank()));
  }
  together(ranks, [&] { check_free_space(); });
}

Saver::~Saver() {
  vouch(false);
  if (latest_) latest_->abandon();
  for (const Lane& lane : lanes_.values) {
    if (lane.save.valid()) lane.save.wait();
  }
}

// From the first rank to those that write a host's folders.
std::map<std::string, std::string> Saver::hand_out(std::map<std::string, std::string> attachments) const {
  std::erase_if(attachments, [&](const auto& file) { return file.second.empty() || ranks_.rank() != 0; });
  if (!uses_hosts() || storage_.partner_of(0) < 0) return attachments;
  std::map<std::string, std::string> own;
  for (;;) {
    auto next = attachments.empty() ? decltype(own)::node_type() : attachments.extract(attachments.begin());
    const std::string name = ranks_.first_given(next ? next.key() : "");
    if (name.empty()) return own;
    std::string bytes = ranks_.first_given(next ? next.mapped() : "");
    if (storage_.leads(ranks_.rank(), Level::local)) own[name] = std::move(bytes);
  }
}

void Saver::check_free_space() {
  for (const Level level : kLevels) {
    if (!lanes_[level].writer || (level == Level::run && !options_.checks_run_folder)) continue;
    const int64_t needed =
        lanes_[level].writer->bytes_to_come() + (level == Level::run ? options_.other_bytes : 0);
    if (!storage_.leads(ranks_.rank(), level)) continue;
    const std::optional<int64_t> free = storage_.files->free_bytes(storage_.home(level));
    if (!free || *free >= needed) continue;
    constexpr std::string_view kWaysOut[] = {
        "Enlarge it (in Docker, with --shm-size), or set checkpoint.memory_every=0",
        "Make room, or choose another checkpoint.local_path",
        "Make room, lower checkpoint.keep, or set checkpoint.every=0"};
    const int64_t count = level == Level::run ? options_.keep + 1 : kGenerations;
    throw InputError("{}: {} has {} free, and needs {} to hold {}{}. {}.", storage_.home(level).string(),
                     name_of(level), format_bytes(*free), format_bytes(needed), count_of(count, "checkpoint"),
                     level == Level::run && options_.other_bytes > 0 ? " and the trained model" : "",
                     kWaysOut[static_cast<int>(level)]);
  }
}

std::vector<Saved> Saver::poll() {
  std::vector<Saved> ended;
  const auto is_open = [](const Lane& lane) { return lane.save.valid(); };
  if (std::none_of(lanes_.values.begin(), lanes_.values.end(), is_open)) return ended;
  const auto bit_of = [](Level level) { return 1U << static_cast<int>(level); };
  unsigned running = 0;
  for (const Level level : kLevels) {
    if (is_open(lanes_[level]) && lanes_[level].save.wait_for(Clock::duration()) != std::future_status::ready)
      running |= bit_of(level);
  }
  running = ranks_.combine(running, std::bit_or());
  for (const Level level : kLevels) {
    if (is_open(lanes_[level]) && (running & bit_of(level)) == 0) ended.push_back(lanes_[level].save.get());
  }
  return ended;
}

void Saver::vouch(bool is_sound) {
  if (verdict_) verdict_->set_value(is_sound);
  verdict_.reset();
}

Level Saver::fastest_of(const ByLevel<bool>& levels) const {
  if (options_.levels[Level::memory]) return Level::memory;
  return levels[Level::local] && options_.levels[Level::local] ? Level::local : Level::run;
}

bool Saver::holds_up(Level level, const ByLevel<bool>& levels) const {
  const Lane& lane = lanes_[level];
  const Level first = fastest_of(levels);
  const bool copies_from_oldest = lane.source == first && lane.step != lanes_[first].step;
  return lane.save.valid() && (levels[level] || level == first || copies_from_oldest);
}

bool Saver::must_wait(const ByLevel<bool>& levels) const {
  return std::any_of(kLevels.begin(), kLevels.end(), [&](Level level) { return holds_up(level, levels); });
}

bool Saver::is_held_up_by_copies() const {
  const ByLevel<bool> memory = {{true, false, false}};
  return holds_up(Level::local, memory) || holds_up(Level::run, memory);
}

std::vector<Saved> Saver::wait(const ByLevel<bool>& levels) {
  for (const Level level : kLevels) {
    if (!holds_up(level, levels)) continue;
    if (level == Level::run) vouch(true);
    lanes_[level].save.wait();
  }
  return poll();
}

std::shared_ptr<ShareWriter> Saver::begin(Manifest header, ByLevel<bool> levels) {
  return begin_at(fastest_of(levels), std::move(header), levels);
}

std::shared_ptr<ShareWriter> Saver::begin_in_run_folder(Manifest header) {
  return begin_at(Level::run, std::move(header), {{false, false, true}});
}

std::shared_ptr<ShareWriter> Saver::begin_at(Level first, Manifest header, ByLevel<bool> levels) {
  STRATA_CHECK(!must_wait(levels));
  const int64_t step = header.progress.step;
  latest_ = std::make_shared<ShareWriter>(share_, storage_.engine, skeleton_.index_bytes);
  std::promise<std::string> committed;
  const std::shared_future<std::string> manifest = committed.get_future();
  const auto start = [&](Level level, auto work) {
    Lane& lane = lanes_[level];
    STRATA_CHECK(lane.writer.has_value());
    if (level == Level::run) {
      vouch(false);  // an earlier save may have failed before it asked
      is_sound_ = verdict_.emplace().get_future();
    }
    lane.step = step;
    lane.source = first;
    lane.save = std::async(std::launch::async, std::move(work));
  };

  start(first, [=, this, share = latest_, committed = std::move(committed)]() mutable {
    try {
      const auto fill = [&](LevelWriter& writer) { return write_first(writer, std::move(header), *share); };
      return run(first, step, fill, &committed);
    } catch (const std::exception&) {
      share->abandon();
      committed.set_exception(std::current_exception());
      throw;
    }
  });
  for (const Level level : kLevels) {
    if (level <= first || !levels[level]) continue;
    start(level, [=, this] {
      manifest.get();
      const auto fill = [&](LevelWriter& writer) {
        writer.copy(lanes_[first].writer->path_of(step), writer.begin(step).get());
        return manifest.get();
      };
      return run(level, step, fill, nullptr);
    });
  }
  return latest_;
}

// Gives the manifest.
std::string Saver::write_first(LevelWriter& level, Manifest header, ShareWriter& share) {
  RankGroup& ranks = level.ranks();
  share.open(level.begin(header.progress.step));
  std::vector<uint64_t> checksums;
  together(ranks, [&] { checksums = share.finish(); });
  const Manifest own = share_.manifest(ranks.rank(), checksums);
  header.ranks = skeleton_.ranks;
  header.files = skeleton_.files;
  header.tensors = skeleton_.tensors;
  header.index_bytes = skeleton_.index_bytes;
  header.rank_bytes = skeleton_.rank_bytes;
  std::string index;
  if (ranks.size() == 1) {
    header.files.front() = own.files.front();
  } else {
    // The key ties the files to this manifest, and is the same for the same state.
    index = encode(own);
    header.index_key = ranks.sum(checksum(std::as_bytes(std::span(index))));
    index = seal_index(index, header, ranks.rank());
  }
  std::string manifest;
  together(ranks, [&] {
    share.close(index);
    if (ranks.rank() == 0) manifest = encode(header);
  });
  return uses_hosts() ? ranks.from_first(manifest) : manifest;
}

Saved Saver::run(Level level, int64_t step, const std::function<std::string(LevelWriter&)>& fill,
                 std::promise<std::string>* committed) {
  const Clock::time_point start = Clock::now();
  LevelWriter& writer = *lanes_[level].writer;
  std::string manifest;
  try {
    manifest = fill(writer);
    writer.commit(step, manifest, level == Level::memory ? nullptr : options_.before_commit);
  } catch (const Error& error) {
    writer.discard(step);
    if (dynamic_cast<const OnEveryRank*>(&error) == nullptr) throw;
    throw Shared<Error>("The checkpoint of step {} could not be saved to {}: {} Earlier ones are intact.",
                        step, name_of(level), error.what());
  }
  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  if (committed != nullptr) committed->set_value(std::move(manifest));
  const bool prunes = level == Level::run && is_sound_.get();
  return {level, step, writer.path_of(step), seconds, prunes ? writer.prune() : ""};
}

}  // namespace strata::checkpoint
