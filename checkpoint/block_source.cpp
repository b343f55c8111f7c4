#include "checkpoint/block_source.h"

#include <algorithm>

#include "checkpoint/index.h"
#include "core/access_error.h"
#include "core/io/checksum.h"
#include "core/tensor.h"

namespace strata::checkpoint {
namespace {

namespace fs = std::filesystem;

// Small ones keep the disk busy while others are checked and used.
constexpr int kBatches = 6;
constexpr int64_t kBatchBytes = kBufferBytes / 2;

}  // namespace

bool BlockRequest::verify() {
  is_filled = id.is_in_index() ? is_sealed(memory, id.block.checksum) : checksum(memory) == id.block.checksum;
  return is_filled;
}

LocalCopies::LocalCopies(FileSystem& files, const Manifest& manifest, std::vector<fs::path> folders,
                         IoEngine engine)
    : files_(files), manifest_(manifest), folders_(std::move(folders)), transfers_(engine) {}

void LocalCopies::fill(std::span<BlockRequest> requests) {
  std::vector<int64_t> wanted;
  for (const BlockRequest& request : requests) {
    if (std::count(wanted.begin(), wanted.end(), request.id.file) == 0) wanted.push_back(request.id.file);
  }
  for (const fs::path& folder : folders_) {
    for (const int64_t file : wanted) fill_from(folder, file, requests);
  }
}

void LocalCopies::fill_from(const fs::path& folder, int64_t file, std::span<BlockRequest> requests) {
  const fs::path path = folder / manifest_.files[file].name;
  std::vector<BlockRequest*> open;
  for (BlockRequest& request : requests) {
    if (request.id.file == file && !request.is_filled) open.push_back(&request);
  }
  if (open.empty() || !files_.exists(path)) return;

  std::string fault;
  try {
    const std::unique_ptr<OpenFile> opened = files_.open(path);
    const BlockId& any = open.front()->id;
    if (any.is_in_index() ? opened->size() < manifest_.index_bytes : opened->size() != any.file_bytes) {
      throw Error("{}: the file has {} bytes, and should have {}.", path.string(), opened->size(),
                  any.is_in_index() ? "more" : std::to_string(any.file_bytes));
    }
    std::vector<Transfer> reads;
    reads.reserve(open.size());
    for (const BlockRequest* request : open)
      reads.push_back({opened.get(), request->id.block.offset, request->memory});
    transfers_.run(IoDirection::read, reads);
  } catch (const AccessError& error) {
    throw Error("{}", error.what());  // which is no reason to pass the checkpoint over
  } catch (const Error& error) {
    fault = error.what();
  }
  for (BlockRequest* request : open) {
    if ((fault.empty() && request->verify()) || !request->fault.empty()) continue;
    const Block& block = request->id.block;
    request->fault = !fault.empty()
                         ? fault
                         : fmt::format("{}: the file is damaged: bytes {} to {} do not match their checksum.",
                                       path.string(), block.offset, block.offset + block.bytes - 1);
  }
}

BlockSource::BlockSource(FileSystem& files, const Manifest& manifest, const std::vector<fs::path>& folders,
                         IoEngine engine, Fetch fetch)
    : manifest_(manifest),
      home_(folders.empty() ? "" : folders.back()),
      fetch_(std::move(fetch)),
      spare_(LocalCopies(files, manifest, folders, engine)) {
  for (int batch = 0; batch < kBatches; ++batch)
    idle_.push_back(std::make_unique<Batch>(LocalCopies(files, manifest, folders, engine)));
}

void BlockSource::expect(BlockId id) {
  if (expected_.empty() || expected_.back() != id) expected_.push_back(id);
}

bool BlockSource::is_expected(BlockId id) const {
  return std::find(expected_.begin(), expected_.end(), id) != expected_.end();
}

std::span<const std::byte> BlockSource::get(BlockId id) {
  if (!is_expected(id)) {
    while (!active_.empty()) retire_batch();
    expected_ = {id};
  }
  while (expected_.front() != id) {
    expected_.pop_front();
    if (started_ == 0) continue;
    --started_;
    if (++position_ == active_.front()->requests.size()) retire_batch();
  }
  start_batches();

  Batch& batch = *active_.front();
  if (batch.done.valid()) {
    batch.done.get();
    if (fetch_) fetch_(batch.requests);
  }
  accept(batch.requests[position_]);
  return batch.requests[position_].memory;
}

std::string BlockSource::read_now(BlockId id) {
  spare_.requests = {{id, spare_.buffer.bytes().first(id.block.bytes)}};
  spare_.copies.fill(spare_.requests);
  if (fetch_) fetch_(spare_.requests);
  accept(spare_.requests.front());
  return {reinterpret_cast<const char*>(spare_.buffer.bytes().data()), static_cast<size_t>(id.block.bytes)};
}

void BlockSource::accept(const BlockRequest& request) {
  if (!request.is_filled && !request.fault.empty()) throw InputError("{}", request.fault);
  if (!request.is_filled) throw InputError("{}: the file is missing.", path_of(request.id.file).string());
  if (mended_fault_.empty()) mended_fault_ = request.fault;
}

void BlockSource::start_batches() {
  while (!idle_.empty() && started_ < expected_.size()) {
    Batch& batch = *active_.emplace_back(std::move(idle_.back()));
    idle_.pop_back();
    batch.requests.clear();
    for (int64_t used = 0; started_ < expected_.size(); ++started_) {
      const int64_t bytes = expected_[started_].block.bytes;
      if (used + bytes > kBatchBytes) break;
      batch.requests.push_back({expected_[started_], batch.buffer.bytes().subspan(used, bytes)});
      used += whole_blocks(bytes);
    }
    batch.done = std::async(std::launch::async, [&batch] { batch.copies.fill(batch.requests); });
  }
}

void BlockSource::retire_batch() {
  Batch& batch = *idle_.emplace_back(std::move(active_.front()));
  active_.pop_front();
  batch.done = {};
  started_ -= batch.requests.size() - std::exchange(position_, 0);
}

}  // namespace strata::checkpoint
