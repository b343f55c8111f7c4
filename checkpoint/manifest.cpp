#include "checkpoint/manifest.h"

#include <algorithm>
#include <set>

#include "core/text.h"

namespace strata::checkpoint {
namespace {

constexpr size_t kMostDimensions = 8;
constexpr int64_t kMostElements = int64_t{1} << 48;
constexpr int64_t kMostCount = int64_t{1} << 53;

bool within(Range part, int64_t size) {
  return part.first >= 0 && part.count > 0 && part.first < size && part.count <= size - part.first;
}

bool is_plain_name(std::string_view name) {
  const auto is_plain = [](unsigned char c) { return c >= ' ' && c != '/' && c != '\\' && c != 0x7f; };
  return !name.empty() && name.size() <= 255 && name.front() != '.' && name != kManifestName &&
         std::all_of(name.begin(), name.end(), is_plain);
}

bool is_valid_shape(const std::vector<int64_t>& shape) {
  int64_t elements = 1;
  for (const int64_t size : shape) {
    if (size <= 0 || size > kMostElements / elements) return false;
    elements *= size;
  }
  return !shape.empty() && shape.size() <= kMostDimensions;
}

// Blocks start at multiples of 8, so none cuts an element or a scale.
bool lies_in(const Extent& extent, DType dtype, const StoredFile& file) {
  const Box& box = extent.box;
  const int64_t block = block_elements(dtype);
  const __int128_t elements =
      __int128_t{box.rows.count - 1} * extent.row_stride + box.columns.count + extent.skipped;
  return extent.offset >= 0 && extent.offset % size_of(has_scales(dtype) ? DType::f32 : dtype) == 0 &&
         extent.skipped >= 0 && extent.skipped < block && extent.row_stride >= box.columns.count &&
         extent.row_stride <= kMostElements &&
         extent.offset + (elements + block - 1) / block * bytes_for(dtype, block) <= file.bytes();
}

// Empty if there is none.
std::string fault_of(const SavedTensor& tensor, const std::vector<StoredFile>& files) {
  if (!is_valid_shape(tensor.shape)) return "has an impossible shape";
  if (tensor.exported_transposed && tensor.shape.size() != 2) return "is transposed, but is no matrix";
  for (const Extent& extent : tensor.extents) {
    if (!within(extent.box.rows, tensor.shape.front()) || !within(extent.box.columns, tensor.row_length()))
      return "has an extent outside its shape";
    if (extent.file < 0 || extent.file >= std::ssize(files) ||
        !lies_in(extent, tensor.dtype, files[extent.file]))
      return "has an extent outside its file";
  }
  return "";
}

// Of a tensor in a manifest, as against an index.
std::string gap_in(const SavedTensor& tensor, const Manifest& manifest) {
  if (manifest.index_bytes > 0)
    return within(tensor.files, manifest.ranks) && tensor.extents.empty() ? "" : "lies in no rank's file";
  return is_tiled(tensor, {{0, tensor.shape.front()}, {0, tensor.row_length()}})
             ? ""
             : "has extents that overlap or leave a gap";
}

bool is_valid(const DataOrder& order, int64_t position) {
  const auto is_count = [](int64_t count) { return count >= 0 && count <= kMostCount; };
  int64_t weights = 0, opening_weights = 0;
  for (const DataOrder::Source& source : order.sources) {
    if (!is_count(source.weight) || !is_count(source.opening_weight) || source.phases.empty()) return false;
    weights += source.weight;
    opening_weights += source.opening_weight;
    if (!is_count(weights) || !is_count(opening_weights)) return false;
    int64_t sequences = 0;
    for (const DataOrder::Phase& phase : source.phases) {
      if (phase.sequence_length < 1 || phase.sequence_length > INT32_MAX || !is_count(phase.sequences))
        return false;
      sequences += phase.sequences;
      if (!is_count(sequences)) return false;
    }
  }
  return order.first_position >= 0 && order.first_position <= position &&
         (order.sources.empty() || weights > 0);
}

std::string fault_of(const Manifest& manifest, bool is_index) {
  const Progress& done = manifest.progress;
  for (const int64_t count : {done.step, done.total_steps, done.updates, done.sequences, done.data_position,
                              done.skipped_in_a_row, done.tokens, manifest.ranks, manifest.rank_bytes}) {
    if (count < 0 || count > kMostCount) return fmt::format("it has a count of {}", count);
  }
  if (!is_valid(manifest.order, done.data_position)) return "its order of data is impossible";
  std::set<std::string_view> names;
  for (const StoredFile& file : manifest.files) {
    if (!is_plain_name(file.name)) return fmt::format("{} is no plain file name", quote(file.name));
    if (!names.insert(file.name).second) return fmt::format("it lists {} twice", quote(file.name));
    const bool is_indexed = &file - manifest.files.data() < manifest.indexed_files();
    if (file.blocks.empty() && !is_indexed && !is_index) return fmt::format("{} is empty", quote(file.name));
    for (const Block& block : file.blocks) {
      if (block.bytes <= 0 || block.bytes > kBlockBytes || block.offset % 8 != 0)
        return fmt::format("{} has a block of {} bytes at {}", quote(file.name), block.bytes, block.offset);
    }
  }
  std::set<std::pair<std::string_view, std::string_view>> tensors;
  __int128_t bytes = 0;
  for (const SavedTensor& tensor : manifest.tensors) {
    std::string fault = tensors.insert({tensor.name, tensor.kind}).second ? fault_of(tensor, manifest.files)
                                                                          : "is listed twice";
    if (fault.empty() && !is_index) fault = gap_in(tensor, manifest);
    if (!fault.empty()) return fmt::format("{} of {} {}", quote(tensor.kind), quote(tensor.name), fault);
    bytes += tensor.elements() * size_of(tensor.dtype);
  }
  return bytes > manifest.bytes() && !is_index ? "its tensors are larger than its files" : "";
}

template <typename Item, typename Matches>
const Item* find_in(const std::vector<Item>& items, const Matches& matches) {
  const auto found = std::find_if(items.begin(), items.end(), matches);
  return found == items.end() ? nullptr : &*found;
}

}  // namespace

std::vector<Box> boxes_of(Range elements, int64_t row_length) {
  std::vector<Box> boxes;
  for (int64_t first = elements.first; first < elements.end(); first += boxes.back().elements()) {
    const int64_t row = first / row_length, column = first % row_length, left = elements.end() - first;
    if (column == 0 && left >= row_length) {
      boxes.push_back({{row, left / row_length}, {0, row_length}});
    } else {
      boxes.push_back({{row, 1}, {column, std::min(row_length - column, left)}});
    }
  }
  return boxes;
}

int64_t SavedTensor::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

TensorIndex::TensorIndex(const Manifest& manifest) {
  for (const SavedTensor& tensor : manifest.tensors) tensors_[{tensor.name, tensor.kind}] = &tensor;
}

const SavedTensor* TensorIndex::find(std::string_view name, std::string_view kind) const {
  const auto found = tensors_.find({name, kind});
  return found == tensors_.end() ? nullptr : found->second;
}

const StoredFile* Manifest::find_file(std::string_view name) const {
  return find_in(files, [&](const StoredFile& each) { return each.name == name; });
}

const SavedSetting* Manifest::find_setting(std::string_view key) const {
  return find_in(settings, [&](const SavedSetting& each) { return each.key == key; });
}

std::optional<std::string> Manifest::value_of(std::string_view key) const {
  const SavedSetting* setting = find_setting(key);
  return setting != nullptr ? std::optional(setting->value) : std::nullopt;
}

int64_t Manifest::bytes() const {
  int64_t total = rank_bytes;
  for (const StoredFile& file : std::span(files).subspan(indexed_files())) total += file.bytes();
  return total;
}

void check(const Manifest& manifest, std::string_view source) {
  if (const std::string fault = fault_of(manifest, false); !fault.empty())
    throw InputError("{}: the manifest is invalid: {}.", source, fault);
}

void check_index(const Manifest& index, std::string_view source) {
  const bool is_of_one_file = index.files.size() == 1 && index.index_bytes == 0;
  if (const std::string fault = is_of_one_file ? fault_of(index, true) : "it is not of one file";
      !fault.empty())
    throw InputError("{}: its index is invalid: {}.", source, fault);
}

// If only the box's own corners occur an odd number of times, each element is covered an odd number of times.
// The areas then tell whether that is once.
bool is_tiled(const SavedTensor& tensor, const Box& box) {
  std::set<std::pair<int64_t, int64_t>> odd;
  const auto toggle_corners = [&](const Box& part) {
    for (const int64_t row : {part.rows.first, part.rows.end()}) {
      for (const int64_t column : {part.columns.first, part.columns.end()}) {
        if (odd.erase({row, column}) == 0) odd.insert({row, column});
      }
    }
  };
  toggle_corners(box);
  __int128_t area = 0;
  for (const Extent& extent : tensor.extents) {
    const Box part = overlap(extent.box, box);
    if (part.elements() > 0) toggle_corners(part);
    area += part.elements();
  }
  return odd.empty() && area == box.elements();
}

std::string name_of_rank_file(int64_t rank) {
  return fmt::format("rank-{:05}.bin", rank);
}

Manifest decode(std::string_view bytes, std::string_view source) {
  Manifest manifest = decode_unchecked(bytes, source);
  check(manifest, source);
  return manifest;
}

Manifest read_manifest(FileSystem& files, const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kManifestName;
  return decode(files.read_file(path, kMostManifestBytes), path.string());
}

}  // namespace strata::checkpoint
