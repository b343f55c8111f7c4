#include "engine/run/state_transfer.h"

#include <algorithm>
#include <cstring>

namespace strata::engine {
namespace {

// The rows of `length` elements that `elements` touches.
Range rows_of(Range elements, int64_t length) {
  const int64_t first = elements.first / length;
  return {first, elements.empty() ? 0 : divide_up(elements.end(), length) - first};
}

// Whether to read just the piece's columns of each row. A table that all blocks share by columns would
// otherwise be read once for each.
bool is_read_by_row(const models::Piece& piece, int64_t buffer_elements) {
  const int64_t length = piece.parameter.row_length();
  return !piece.parameter.stored_transposed && (8 * piece.columns.count < length || length > buffer_elements);
}

// Puts some of the piece's rows in `values`, each with its padding.
void read_rows(const models::Piece& piece, Range rows, bool by_row, const models::ReadParameter& source,
               float* values) {
  const int64_t length = piece.parameter.row_length(), first = (piece.rows.first + rows.first) * length;
  if (!by_row) source(piece.parameter, first, {values, static_cast<size_t>(rows.count * length)});
  for (int64_t row = 0; (by_row || piece.columns.count < length) && row < rows.count; ++row) {
    const std::span<float> to(values + row * piece.room_columns, piece.columns.count);
    const int64_t from = row * length + piece.columns.first;
    if (!by_row) std::memmove(to.data(), values + from, to.size_bytes());
    if (by_row && !to.empty()) source(piece.parameter, first + from, to);
    std::fill_n(to.data() + to.size(), piece.room_columns - piece.columns.count, 0.0F);
  }
}

void start_statistic(const models::Parameter& statistic, int64_t /*first*/, std::span<float> values) {
  std::ranges::fill(values, statistic.initializer.mean);
}

}  // namespace

StateTransfer::StateTransfer(const Model& model, const planner::CompiledPlan& plan, const Memory& memory)
    : model_(model),
      shape_(plan.shape),
      program_(plan.programs.front()),
      memory_(memory),
      access_(program_, memory),
      rank_plan_(plan.rank_plan()),
      transfer_(memory.view(program_, program_.state.transfer)) {
  for (int group = 0; group < plan.plan.group_count(); ++group) {
    for (const Member& member : model.groups[group].members())
      members_.insert({member.piece.parameter.name, {group, &member}});
  }
}

void StateTransfer::initialize(Stream& stream, const models::ReadParameter& source,
                               models::Quantizer quantizer) {
  access_.clear(stream);
  for (int group = 0; group < std::ssize(model_.groups); ++group) {
    for (const Member& member : model_.groups[group].members()) {
      if (member.piece.parameter.is_statistic) {
        upload(stream, group, member, start_statistic);
      } else if (source && member.piece.parameter.quantization) {
        upload_record(stream, group, member, quantizer);
      } else if (source) {
        upload(stream, group, member, source);
      }
    }
  }

  const std::vector<float> constants = model_.constants(shape_.sequence_length);
  for (int64_t first = 0; first < std::ssize(constants); first += transfer_.elements()) {
    const int64_t count = std::min(transfer_.elements(), std::ssize(constants) - first);
    std::copy_n(constants.begin() + first, count, transfer_.as<float>());
    copy_in(stream, program_.state.constants, {first, count});
  }
  if (source) access_.finish();  // else `restore` does, and spares the disk a round of zeros
}

void StateTransfer::upload(Stream& stream, int group, const Member& member,
                           const models::ReadParameter& source) {
  const models::Piece& piece = member.piece;
  const State::Group& state = program_.state.groups[group];
  const Range extent = model_.groups[group].extent_of(member);
  const Range rows = rows_of(
      overlap(extent, rank_plan_.placement(group).written_weights()).from(extent.first), piece.room_columns);
  const bool by_row = is_read_by_row(piece, transfer_.elements());
  const int64_t most = transfer_.elements() / (by_row ? piece.room_columns : piece.parameter.row_length());
  for (int64_t row = rows.first; row < rows.end(); row += most) {
    const int64_t count = std::min(most, rows.end() - row);
    read_rows(piece, {row, count}, by_row, source, transfer_.as<float>());
    const Range filled = {extent.first + row * piece.room_columns, count * piece.room_columns};
    if (state.master != state.weights) copy_in(stream, state.master, filled);
    copy_in(stream, state.weights, filled);
  }
}

void StateTransfer::upload_record(Stream& stream, int group, const Member& member,
                                  models::Quantizer& quantizer) {
  const models::Piece& piece = member.piece;
  const Range extent = model_.groups[group].extent_of(member);
  const Range held = overlap(extent, rank_plan_.placement(group).written_weights());
  if (held.empty() || piece.rows.empty()) return;
  const models::QuantizedMatrix& matrix = quantizer(piece.parameter, member.matrix);
  const std::vector<std::byte> record =
      matrix.cut(piece.rows.from(member.matrix * matrix.layout().rows), piece.columns,
                 model_.groups[group].layouts(member.view).front());
  constexpr int64_t kWordBytes = size_of(DType::i32);
  for (int64_t first = held.first; first < held.end(); first += transfer_.elements()) {
    const Range words = overlap({first, transfer_.elements()}, held);
    std::copy_n(&record[(first - extent.first) * kWordBytes], words.count * kWordBytes, transfer_.data);
    access_.write(stream, program_.state.groups[group].weights, words, transfer_.data);
  }
}

void StateTransfer::copy_in(Stream& stream, BufferId id, Range range) {
  const Buffer& buffer = program_.buffers[id];
  const Range held = overlap(range, buffer.elements());
  if (held.empty()) return;
  const Tensor values = transfer_.slice_columns(held.first - range.first, held.count);
  // In place: each narrower element lands on one that has been read.
  if (buffer.dtype != DType::f32) encode_floats(values.as<float>(), buffer.dtype, held.count, values.data);
  access_.write(stream, id, held, values.data);
}

void StateTransfer::copy_out(Stream& stream, BufferId id, Range range) {
  const DType dtype = program_.buffers[id].dtype;
  // In place again: narrower elements lie at the end, and each is read before its bytes are written.
  std::byte* stored = transfer_.data + range.count * (size_of(DType::f32) - size_of(dtype));
  access_.read(stream, id, range, stored);
  if (size_of(dtype) < size_of(DType::f32)) decode_floats(stored, dtype, range.count, transfer_.as<float>());
}

void StateTransfer::scan(Stream& stream, BufferId id, Range elements, const TakeValues& take) {
  for (int64_t first = elements.first; first < elements.end(); first += transfer_.elements()) {
    const int64_t count = std::min(transfer_.elements(), elements.end() - first);
    copy_out(stream, id, {first, count});
    take(first, {transfer_.as<float>(), static_cast<size_t>(count)});
  }
}

void StateTransfer::read(Stream& stream, const WeightRequest& request, const TakeValues& take) {
  const Range wanted = request.elements;
  for (auto [entry, end] = members_.equal_range(request.parameter); entry != end; ++entry) {
    const auto [group, member] = entry->second;
    const models::Piece& piece = member->piece;
    STRATA_CHECK(!piece.parameter.quantization);
    const Placement& placement = rank_plan_.placement(group);
    // Both the first and the last stage have a frozen table that is tied.
    const bool is_second_use =
        group == rank_plan_.model().units.front().groups.front() && !rank_plan_.runs(0);
    const bool answers = placement.frozen ? !is_second_use && !placement.shard.empty() : placement.updates();
    if (!answers || (placement.copy != 0 && !request.any_copy)) continue;
    const int64_t start = model_.groups[group].extent_of(*member).first,
                  length = piece.parameter.row_length();
    const Range rows = overlap(rows_of(wanted, length), piece.rows).from(piece.rows.first);
    const Range held =
        overlap({start + rows.first * piece.room_columns, rows.count * piece.room_columns}, placement.shard);

    const auto take_loaded = [&](int64_t first, std::span<const float> values) {
      const Range loaded = {first, std::ssize(values)};
      const Range loaded_rows = rows_of(loaded.from(start), piece.room_columns);
      for (int64_t row = loaded_rows.first; row < loaded_rows.end(); ++row) {
        const Range in_slab = {start + row * piece.room_columns, piece.columns.count};
        const int64_t shift = (piece.rows.first + row) * length + piece.columns.first - in_slab.first;
        const Range run = overlap(overlap(in_slab, loaded), wanted.from(shift));
        if (!run.empty()) take(run.first + shift, values.subspan(run.first - first, run.count));
      }
    };
    scan(stream, program_.state.groups[group].master, held, take_loaded);
  }
}

}  // namespace strata::engine
