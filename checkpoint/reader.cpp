#include "checkpoint/reader.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "checkpoint/block_source.h"
#include "checkpoint/index.h"
#include "core/dynamic8.h"
#include "core/text.h"

namespace strata::checkpoint {
namespace {

// The part of an extent that lies in a box: `rows` runs of `run_bytes`, the first at `offset`. With scales,
// `offset` is that of a block of codes, and the other sizes count only codes.
struct Runs {
  Box box;
  int file = 0;
  int64_t offset = 0;
  int64_t run_bytes = 0;
  int64_t stride_bytes = 0;
  int64_t skipped = 0;  // as in Extent
  DType dtype = DType::f32;

  Range bytes() const {
    const int64_t end = skipped + (box.rows.count - 1) * stride_bytes + run_bytes;
    return {offset, has_scales(dtype) ? bytes_for(dtype, round_up(end, kDynamic8Elements)) : end};
  }
};

std::vector<Runs> runs_of(const SavedTensor& tensor, const Box& wanted) {
  const int64_t size = size_of(tensor.dtype);
  std::vector<Runs> all;
  for (const Extent& extent : tensor.extents) {
    const Box box = overlap(extent.box, wanted);
    if (box.elements() == 0) continue;
    const int64_t before = extent.skipped + (box.rows.first - extent.box.rows.first) * extent.row_stride +
                           box.columns.first - extent.box.columns.first;
    const int64_t skipped = before % block_elements(tensor.dtype);
    all.push_back({box, extent.file, extent.offset + bytes_for(tensor.dtype, before - skipped),
                   box.columns.count * size, extent.row_stride * size, skipped, tensor.dtype});
  }
  return all;
}

// The numbers of the blocks that hold some bytes.
Range blocks_of(const StoredFile& file, Range bytes) {
  const auto holding = [&](int64_t offset) {
    return std::partition_point(file.blocks.begin(), file.blocks.end(),
                                [&](const Block& block) { return block.offset + block.bytes <= offset; }) -
           file.blocks.begin();
  };
  return {holding(bytes.first), holding(bytes.end() - 1) + 1 - holding(bytes.first)};
}

BlockId id_of(const Manifest& manifest, int file, int64_t block) {
  return {file, manifest.files[file].blocks[block], manifest.files[file].bytes()};
}

void expect_blocks(BlockSource& source, const Manifest& manifest, int file, Range blocks) {
  for (int64_t block = blocks.first; block < blocks.end(); ++block)
    source.expect(id_of(manifest, file, block));
}

// Calls `take` with each block's number and bytes.
template <typename Take>
void read_blocks(BlockSource& source, const Manifest& manifest, int file, Range blocks, const Take& take) {
  if (blocks.empty()) return;
  if (!source.is_expected(id_of(manifest, file, blocks.end() - 1)))
    expect_blocks(source, manifest, file, blocks);
  for (auto block = static_cast<int32_t>(blocks.first); block < blocks.end(); ++block)
    take(block, source.get(id_of(manifest, file, block)));
}

void convert(const std::byte* from, DType stored, int64_t count, std::byte* to, DType wanted) {
  if (stored == wanted) {
    std::memcpy(to, from, count * size_of(stored));
    return;
  }
  std::array<float, 1024> values;
  for (int64_t done = 0; done < count; done += std::ssize(values)) {
    const int64_t part = std::min(std::ssize(values), count - done);
    decode_floats(from + done * size_of(stored), stored, part, values.data());
    encode_floats(values.data(), wanted, part, to + done * size_of(wanted));
  }
}

// Copies what a block at `offset` holds of the runs. `into` has the shape of their box.
void scatter(Runs runs, DType dtype, int64_t offset, std::span<const std::byte> block, Tensor into) {
  const int64_t size = size_of(dtype);
  const Range held = {offset, std::ssize(block)};
  if (runs.stride_bytes == runs.run_bytes && into.contiguous()) {
    runs.stride_bytes = runs.run_bytes = runs.bytes().count;
    into = Tensor::vector(into.data, into.dtype, into.elements());
  }
  for (int64_t row = std::max<int64_t>(offset - runs.offset, 0) / runs.stride_bytes; row < into.rows; ++row) {
    const Range run = {runs.offset + row * runs.stride_bytes, runs.run_bytes};
    if (run.first >= held.end()) break;
    const Range part = overlap(run, held);
    if (part.empty()) continue;
    const Tensor target = into.slice_rows(row, 1).slice_columns((part.first - run.first) / size, 0);
    convert(block.data() + (part.first - offset), dtype, part.count / size, target.data, into.dtype);
  }
}

// Calls take(row, column, codes, scale) for the codes of the runs that a block of the file at `offset` holds,
// a stretch at a time. `scale` carries over from the file's block before.
template <typename Take>
void scatter_codes(const Runs& runs, int64_t offset, std::span<const std::byte> block, float& scale,
                   const Take& take) {
  constexpr int64_t kBytes = sizeof(Dynamic8Block), kCodesAt = offsetof(Dynamic8Block, codes);
  const Range held = overlap(Range{offset, std::ssize(block)}, runs.bytes());
  for (int64_t number = (held.first - runs.offset) / kBytes; runs.offset + number * kBytes < held.end();
       ++number) {
    const int64_t start = runs.offset + number * kBytes;
    if (start >= offset) std::memcpy(&scale, block.data() + (start - offset), sizeof scale);
    // From here on, places count codes from the runs' corner.
    const Range bytes = overlap(Range{start + kCodesAt, kDynamic8Elements}, held);
    const Range places = bytes.from(start + kCodesAt + runs.skipped - number * kDynamic8Elements);
    const auto* codes = reinterpret_cast<const uint8_t*>(block.data()) + (bytes.first - offset);
    for (int64_t row = std::max<int64_t>(places.first, 0) / runs.stride_bytes;
         row < runs.box.rows.count && row * runs.stride_bytes < places.end(); ++row) {
      const Range part = overlap(Range{row * runs.stride_bytes, runs.run_bytes}, places);
      if (part.empty()) continue;
      take(row, part.first - row * runs.stride_bytes,
           std::span(codes + (part.first - places.first), part.count), scale);
    }
  }
}

// The same for all of a box, from whose corner the rows and columns then count.
template <typename Take>
void read_scaled(BlockSource& source, const Manifest& manifest, const SavedTensor& tensor, const Box& box,
                 const Take& take) {
  for (const Runs& runs : runs_of(tensor, box)) {
    const StoredFile& file = manifest.files[runs.file];
    const auto take_in_box = [&](int64_t row, int64_t column, std::span<const uint8_t> codes, float scale) {
      take(row + runs.box.rows.first - box.rows.first, column + runs.box.columns.first - box.columns.first,
           codes, scale);
    };
    float scale = 0;
    read_blocks(source, manifest, runs.file, blocks_of(file, runs.bytes()),
                [&](int32_t block, std::span<const std::byte> bytes) {
                  scatter_codes(runs, file.blocks[block].offset, bytes, scale, take_in_box);
                });
  }
}

}  // namespace

Reader::Reader(FileSystem& files, const std::filesystem::path& folder)
    : manifest_(std::make_shared<Manifest>(read_manifest(files, folder))),
      source_(std::make_unique<BlockSource>(files, *manifest_, std::vector{folder})) {}

Reader::Reader(std::shared_ptr<Manifest> manifest, std::unique_ptr<BlockSource> source, int likely_file)
    : manifest_(std::move(manifest)), source_(std::move(source)), likely_file_(likely_file) {}

Reader::~Reader() = default;

void Reader::read_index(int file) {
  if (file >= manifest_->indexed_files() || read_indexes_.contains(file)) return;
  std::string sealed;
  for (const Block& block : index_blocks(*manifest_, file)) sealed += source_->read_now({file, block});
  add_index(sealed, file, source_->path_of(file).string(), *manifest_);
  read_indexes_.insert(file);
}

// Later ranks tend to have later rows, so the search spreads from where even shares would have the box.
const SavedTensor& Reader::locate(const SavedTensor& tensor, const Box& box) {
  const SavedTensor& own = *tensors_.find(tensor.name, tensor.kind);
  if (manifest_->index_bytes == 0 || box.elements() == 0) return own;
  const Range files = own.files;
  if (files.holds(likely_file_)) read_index(likely_file_);
  const int64_t guess =
      files.first + static_cast<int64_t>(__int128_t{box.rows.first} * files.count / own.shape.front());
  for (int64_t tried = 0; !is_tiled(own, box);) {
    int64_t file = -1;
    while (tried < 2 * files.count &&
           (!files.holds(file) || read_indexes_.contains(static_cast<int>(file)))) {
      file = tried % 2 == 0 ? guess + tried / 2 : guess - 1 - tried / 2;
      ++tried;
    }
    if (!files.holds(file) || read_indexes_.contains(static_cast<int>(file))) {
      throw InputError("{}: {} of {} has extents that overlap or leave a gap.",
                       source_->path_of(guess).string(), quote(own.kind), quote(own.name));
    }
    read_index(static_cast<int>(file));
  }
  return own;
}

void Reader::expect(const SavedTensor& tensor, const Box& box) {
  for (const Runs& runs : runs_of(locate(tensor, box), box))
    expect_blocks(*source_, *manifest_, runs.file, blocks_of(manifest_->files[runs.file], runs.bytes()));
}

void Reader::read(const SavedTensor& tensor, const Box& box, Tensor into) {
  STRATA_CHECK(into.rows == box.rows.count && into.columns == box.columns.count);
  if (has_scales(tensor.dtype)) {
    const std::span levels = levels_of(tensor.dtype);
    return read_scaled(*source_, *manifest_, locate(tensor, box), box,
                       [&](int64_t row, int64_t column, std::span<const uint8_t> codes, float scale) {
                         float values[kDynamic8Elements];
                         std::ranges::transform(codes, values,
                                                [&](uint8_t code) { return levels[code] * scale; });
                         encode_floats(values, into.dtype, std::ssize(codes),
                                       into.slice_rows(row, 1).slice_columns(column, 0).data);
                       });
  }
  int64_t filled = 0;
  for (const Runs& runs : runs_of(locate(tensor, box), box)) {
    const StoredFile& file = manifest_->files[runs.file];
    const Tensor part =
        into.slice_rows(runs.box.rows.first - box.rows.first, runs.box.rows.count)
            .slice_columns(runs.box.columns.first - box.columns.first, runs.box.columns.count);
    read_blocks(*source_, *manifest_, runs.file, blocks_of(file, runs.bytes()),
                [&](int32_t block, std::span<const std::byte> bytes) {
                  scatter(runs, tensor.dtype, file.blocks[block].offset, bytes, part);
                });
    filled += runs.box.elements();
  }
  STRATA_CHECK(filled == box.elements());
}

void Reader::read_codes(const SavedTensor& tensor, const Box& box, uint8_t* codes, Tensor scales) {
  STRATA_CHECK(has_scales(tensor.dtype) && scales.dtype == DType::f32);
  STRATA_CHECK(scales.rows == box.rows.count && scales.columns == box.columns.count);
  read_scaled(*source_, *manifest_, locate(tensor, box), box,
              [&](int64_t row, int64_t column, std::span<const uint8_t> stretch, float scale) {
                std::ranges::copy(stretch, codes + row * scales.stride + column);
                std::fill_n(scales.as<float>() + row * scales.stride + column, stretch.size(), scale);
              });
}

void Reader::read(const SavedTensor& tensor, int64_t first, std::span<float> values) {
  auto* next = reinterpret_cast<std::byte*>(values.data());
  for (const Box& box : boxes_of({first, std::ssize(values)}, tensor.row_length())) {
    read(tensor, box, Tensor::matrix(next, DType::f32, box.rows.count, box.columns.count));
    next += box.elements() * size_of(DType::f32);
  }
}

std::string Reader::read(const StoredFile& file) {
  if (file.bytes() > kMostManifestBytes)
    throw InputError("{} has {} bytes, too many to read at once.", quote(file.name), file.bytes());
  std::string contents;
  read_blocks(*source_, *manifest_, static_cast<int>(&file - manifest_->files.data()),
              {0, std::ssize(file.blocks)}, [&](int32_t /*block*/, std::span<const std::byte> bytes) {
                contents.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
              });
  return contents;
}

int64_t Reader::bytes_of(const StoredFile& file) {
  const auto number = static_cast<int>(&file - manifest_->files.data());
  read_index(number);
  return std::max(file.bytes(), number < manifest_->indexed_files() ? manifest_->index_bytes : 0);
}

void Reader::verify(const StoredFile& file) {
  read_index(static_cast<int>(&file - manifest_->files.data()));
  read_blocks(*source_, *manifest_, static_cast<int>(&file - manifest_->files.data()),
              {0, std::ssize(file.blocks)}, [](int32_t /*block*/, std::span<const std::byte> /*bytes*/) {});
}

}  // namespace strata::checkpoint
