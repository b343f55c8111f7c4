// A manifest's file: a header, then the Protobuf message.

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/stubs/logging.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "checkpoint/manifest.h"
#include "core/io/checksum.h"
#include "core/io/io_request.h"
#include "core/text.h"
#include "manifest.pb.h"

namespace strata::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "Checkpoints are little-endian.");

constexpr char kMagic[8] = {'S', 'T', 'R', 'A', 'T', 'A', 'C', 'K'};

// The same in every format.
struct Header {
  char magic[8] = {};
  uint64_t checksum = 0;  // of all that follows it
  uint64_t format = 0;
};
constexpr size_t kCheckedFrom = offsetof(Header, format);

constexpr int64_t kMostIndexes = int64_t{1} << 16;  // as many as a job can have ranks

// In the order of their numbers in wire::DType, from 1.
constexpr DType kSavedDTypes[] = {DType::f32, DType::bf16, DType::dynamic8, DType::unsigned_dynamic8};

uint64_t checksum_of_file(std::string_view file) {
  return checksum(std::as_bytes(std::span(file.substr(kCheckedFrom))));
}

// An empty record takes two bytes in the file and a hundred in memory. No valid one is as short as that.
size_t count_records(std::string_view body, int depth) {
  using Wire = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(body.data()),
                                               static_cast<int>(body.size()));
  size_t records = 0;
  for (uint32_t tag = 0; (tag = input.ReadTag()) != 0; ++records) {
    // Only the order has records inside records: its sources, and their phases.
    const int nested =
        depth == 0 ? int{wire::Manifest::kOrderFieldNumber} : int{wire::DataOrder::kSourcesFieldNumber};
    if (depth < 2 && tag == Wire::MakeTag(nested, Wire::WIRETYPE_LENGTH_DELIMITED)) {
      std::string inner;
      if (!Wire::ReadBytes(&input, &inner)) break;
      records += count_records(inner, depth + 1);
    } else if (!Wire::SkipField(&input, tag)) {
      break;
    }
  }
  return records;
}

void encode_tensor(const SavedTensor& tensor, wire::Manifest& message) {
  for (const Extent& extent : tensor.extents) {
    wire::Extent& record = *message.add_extents();
    record.set_tensor(message.tensors_size());
    record.set_first_row(extent.box.rows.first);
    record.set_rows(extent.box.rows.count);
    record.set_first_column(extent.box.columns.first);
    record.set_columns(extent.box.columns.count);
    record.set_file(extent.file);
    record.set_offset(extent.offset);
    record.set_row_stride(extent.row_stride);
    record.set_skipped(extent.skipped);
  }
  const DType* dtype = std::ranges::find(kSavedDTypes, tensor.dtype);
  STRATA_CHECK(dtype != std::end(kSavedDTypes));
  wire::Tensor& record = *message.add_tensors();
  record.set_name(tensor.name);
  record.set_kind(tensor.kind);
  record.set_dtype(static_cast<wire::DType>(dtype - kSavedDTypes + 1));
  for (const int64_t size : tensor.shape) record.add_shape(size);
  record.set_exported_transposed(tensor.exported_transposed);
  record.set_first_rank(tensor.files.first);
  record.set_rank_count(tensor.files.count);
}

void encode_mark(const Mark& mark, wire::Mark& record) {
  record.set_steps(mark.steps);
  record.set_tokens(mark.tokens);
  record.set_epochs(mark.epochs);
}

Mark decode_mark(const wire::Mark& record) {
  return {record.steps(), record.tokens(), record.epochs()};
}

void encode_order(const DataOrder& order, wire::DataOrder& message) {
  message.set_first_position(order.first_position);
  for (const DataOrder::Source& source : order.sources) {
    wire::Source& record = *message.add_sources();
    record.set_fingerprint(source.fingerprint);
    record.set_weight(source.weight);
    record.set_opening_weight(source.opening_weight);
    for (const DataOrder::Phase& phase : source.phases) {
      wire::Phase& part = *record.add_phases();
      part.set_sequence_length(phase.sequence_length);
      part.set_packing(phase.packing);
      part.set_shuffle(phase.shuffle);
      part.set_drops_long_rows(phase.drops_long_rows);
      part.set_seed(phase.seed);
      part.set_sequences(phase.sequences);
    }
  }
}

DataOrder decode_order(const wire::DataOrder& message) {
  DataOrder order = {message.first_position()};
  for (const wire::Source& record : message.sources()) {
    order.sources.push_back({record.fingerprint(), record.weight(), record.opening_weight()});
    for (const wire::Phase& part : record.phases()) {
      order.sources.back().phases.push_back({part.sequence_length(), part.packing(), part.shuffle(),
                                             part.drops_long_rows(), part.seed(), part.sequences()});
    }
  }
  return order;
}

// Returns what is wrong, if anything.
std::string decode_contents(const wire::Manifest& message, Manifest& manifest) {
  if (manifest.index_bytes != 0 &&
      (manifest.index_bytes < 0 || manifest.index_bytes > kMostManifestBytes ||
       manifest.index_bytes % kIoBlockBytes != 0 || !Range{1, kMostIndexes}.holds(manifest.ranks)))
    return fmt::format("it has {} indexes of {} bytes", manifest.ranks, manifest.index_bytes);
  for (int64_t rank = 0; rank < manifest.indexed_files(); ++rank)
    manifest.files.push_back({name_of_rank_file(rank)});
  for (const wire::File& record : message.files()) {
    if (record.block_bytes_size() != record.block_checksums_size())
      return fmt::format("{} lacks a checksum for each block", quote(record.name()));
    StoredFile& file = manifest.files.emplace_back(StoredFile{record.name()});
    for (int i = 0; i < record.block_bytes_size(); ++i)
      file.blocks.push_back({file.bytes(), record.block_bytes(i), record.block_checksums(i)});
  }
  for (const wire::Tensor& record : message.tensors()) {
    if (!Range{1, std::ssize(kSavedDTypes)}.holds(record.dtype()))
      return fmt::format("{} has an unknown dtype", quote(record.name()));
    manifest.tensors.push_back({.name = record.name(),
                                .kind = record.kind(),
                                .dtype = kSavedDTypes[record.dtype() - 1],
                                .shape = {record.shape().begin(), record.shape().end()},
                                .exported_transposed = record.exported_transposed(),
                                .files = {record.first_rank(), record.rank_count()}});
  }
  for (const wire::Extent& record : message.extents()) {
    if (!Range{0, message.tensors_size()}.holds(record.tensor()) ||
        !Range{0, message.files_size()}.holds(record.file()))
      return "an extent refers to a tensor or a file that is not listed";
    manifest.tensors[record.tensor()].extents.push_back(
        {.box = {{record.first_row(), record.rows()}, {record.first_column(), record.columns()}},
         .file = static_cast<int>(record.file()),
         .offset = record.offset(),
         .row_stride = record.row_stride(),
         .skipped = record.skipped()});
  }
  return "";
}

Header header_of(std::string_view bytes, std::string_view source) {
  Header header;
  if (bytes.size() >= sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  if (std::memcmp(header.magic, kMagic, sizeof kMagic) != 0)
    throw InputError("{}: the file is damaged, or is no manifest of a checkpoint.", source);
  if (std::ssize(bytes) > kMostManifestBytes || header.checksum != checksum_of_file(bytes) ||
      header.format == 0)
    throw InputError("{}: the file is damaged: it does not match its checksum.", source);
  if (header.format > kFormat) {
    throw NewerFormat(
        "{}: the checkpoint has format {}, and this version of Strata reads up to {}. Use a newer version.",
        source, header.format, kFormat);
  }
  return header;
}

}  // namespace

std::string encode(const Manifest& manifest) {
  wire::Manifest message;
  message.set_writer(manifest.writer);
  message.set_unix_seconds(manifest.unix_seconds);
  message.set_run_id(manifest.run_id);
  message.set_start(manifest.start);
  message.set_ranks(manifest.ranks);
  message.set_is_milestone(manifest.is_milestone);
  message.set_index_bytes(manifest.index_bytes);
  message.set_index_key(manifest.index_key);
  message.set_rank_bytes(manifest.rank_bytes);
  wire::Progress& progress = *message.mutable_progress();
  progress.set_step(manifest.progress.step);
  progress.set_total_steps(manifest.progress.total_steps);
  progress.set_updates(manifest.progress.updates);
  progress.set_sequences(manifest.progress.sequences);
  progress.set_data_position(manifest.progress.data_position);
  progress.set_skipped_in_a_row(manifest.progress.skipped_in_a_row);
  progress.set_smoothed_loss(manifest.progress.smoothed_loss);
  progress.set_tokens(manifest.progress.tokens);
  encode_mark(manifest.progress.before, *progress.mutable_before());
  encode_mark(manifest.progress.warm, *progress.mutable_warm());
  progress.set_first_loss(manifest.progress.first_loss);
  progress.set_format_1_pace(manifest.progress.format_1_pace);
  progress.set_epochs(manifest.progress.epochs);
  encode_order(manifest.order, *message.mutable_order());
  message.mutable_identity()->set_model(manifest.identity.model);
  message.mutable_identity()->set_tokenizer(manifest.identity.tokenizer);
  message.mutable_identity()->set_data(manifest.identity.data);
  for (const auto& [key, value, was_auto] : manifest.settings) {
    wire::Setting& record = *message.add_settings();
    record.set_key(key);
    record.set_value(value);
    record.set_was_auto(was_auto);
  }
  for (const StoredFile& file : std::span(manifest.files).subspan(manifest.indexed_files())) {
    wire::File& record = *message.add_files();
    record.set_name(file.name);
    for (const Block& block : file.blocks) {
      record.add_block_bytes(static_cast<uint32_t>(block.bytes));
      record.add_block_checksums(block.checksum);
    }
  }
  for (const SavedTensor& tensor : manifest.tensors) encode_tensor(tensor, message);

  if (const auto bytes = static_cast<int64_t>(sizeof(Header) + message.ByteSizeLong());
      bytes > kMostManifestBytes) {
    throw Error("The checkpoint's manifest would take {}, and the limit is {}.", format_bytes(bytes),
                format_bytes(kMostManifestBytes));
  }
  const bool is_scaled = std::ranges::any_of(manifest.tensors, has_scales, &SavedTensor::dtype);
  const int format = manifest.index_bytes > 0 ? kFormat
                     : is_scaled              ? kFormatWithoutIndexes
                                              : kFormatWithoutScales;
  Header header = {.format = static_cast<uint64_t>(format)};
  std::memcpy(header.magic, kMagic, sizeof kMagic);
  std::string file(reinterpret_cast<const char*>(&header), sizeof header);
  message.AppendToString(&file);
  header.checksum = checksum_of_file(file);
  std::memcpy(file.data(), &header, sizeof header);
  return file;
}

Manifest decode_unchecked(std::string_view bytes, std::string_view source) {
  const Header header = header_of(bytes, source);
  const std::string_view body = bytes.substr(sizeof header);
  const google::protobuf::LogSilencer silence;  // or it would print about text that is not UTF-8
  wire::Manifest message;
  if (count_records(body, 0) > 1024 + body.size() / 8 ||
      !message.ParseFromArray(body.data(), static_cast<int>(body.size())))
    throw InputError("{}: the manifest is invalid: its message cannot be parsed.", source);

  const wire::Progress& progress = message.progress();
  Manifest manifest = {
      .format = static_cast<int>(header.format),
      .writer = message.writer(),
      .unix_seconds = message.unix_seconds(),
      .run_id = message.run_id(),
      .start = message.start(),
      .ranks = message.ranks(),
      .progress = {progress.step(), progress.total_steps(), progress.updates(), progress.sequences(),
                   progress.data_position(), progress.skipped_in_a_row(), progress.smoothed_loss(),
                   progress.tokens(), decode_mark(progress.before()), decode_mark(progress.warm()),
                   progress.first_loss(), progress.format_1_pace(), progress.epochs()},
      .identity = {message.identity().model(), message.identity().tokenizer(), message.identity().data()},
      .order = decode_order(message.order()),
      .is_milestone = message.is_milestone(),
      .index_bytes = message.index_bytes(),
      .index_key = message.index_key(),
      .rank_bytes = message.rank_bytes()};
  for (const wire::Setting& record : message.settings())
    manifest.settings.push_back({record.key(), record.value(), record.was_auto()});
  if (const std::string fault = decode_contents(message, manifest); !fault.empty())
    throw InputError("{}: the manifest is invalid: {}.", source, fault);
  return manifest;
}

}  // namespace strata::checkpoint
