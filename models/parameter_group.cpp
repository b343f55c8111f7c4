#include "models/parameter_group.h"

#include <algorithm>

#include "core/error.h"

namespace strata::models {

Piece Piece::whole(const Parameter& parameter) {
  return of_rows(parameter, {0, parameter.shape[0]}, parameter.shape[0]);
}

Piece Piece::of_rows(const Parameter& parameter, Range rows, int64_t room) {
  return {parameter, rows, {0, parameter.row_length()}, room, parameter.row_length()};
}

Piece Piece::of_columns(const Parameter& parameter, Range columns, int64_t room) {
  return {parameter, {0, parameter.shape[0]}, columns, parameter.shape[0], room};
}

ParameterView ParameterGroup::declare(std::vector<Piece> stack, int64_t row_multiple) {
  const bool matrix = stack.front().parameter.shape.size() == 2;
  const int64_t columns = stack.front().room_columns;
  int64_t& used = matrix ? decayed_elements_ : other_elements_;

  int64_t rows = 0;
  for (Piece& piece : stack) {
    piece.parameter.frozen = spec_.frozen;
    piece.parameter.follows_loads = spec_.counts_tokens;
    STRATA_CHECK(piece.room_columns == columns);
    members_.push_back({piece, {piece.rows.count, columns, matrix, used + rows * columns, spec_}});
    rows += piece.room_rows;
  }

  const ParameterView view = matrix ? ParameterView{round_up(rows, row_multiple), columns, true, used, spec_}
                                    : ParameterView{1, rows, false, used, spec_};
  used += round_up(view.rows * view.columns, kAlignmentElements);
  return view;
}

std::vector<RecordLayout> Piece::records() const {
  return std::vector(parameter.matrices,
                     record_layout(parameter.quantization.value(), parameter.shape[0] / parameter.matrices,
                                   parameter.row_length(), room_rows / parameter.matrices, room_columns));
}

ParameterView ParameterGroup::declare_quantized(const std::vector<Piece>& stack) {
  ParameterView view = {0,     stack.front().room_columns, true, decayed_elements_,
                        spec_, {std::ssize(layouts_), 0}};
  for (const Piece& piece : stack) {
    const int64_t matrix_rows = piece.parameter.shape[0] / piece.parameter.matrices;
    for (int matrix = 0; const RecordLayout& layout : piece.records()) {
      Piece own = piece;
      own.parameter.frozen = true;
      own.rows = strata::overlap(piece.rows, {matrix * matrix_rows, matrix_rows});
      own.room_rows = layout.rows;
      members_.push_back(
          {own,
           {own.rows.count, view.columns, true, decayed_elements_, spec_, {std::ssize(layouts_), 1}},
           matrix++});
      layouts_.push_back(layout);
      decayed_elements_ += words_of(layout);
      view.rows += layout.rows;
      ++view.parts.count;
    }
  }
  largest_quantized_ = std::max(largest_quantized_, view.rows * view.columns);
  return view;
}

GroupCost ParameterGroup::cost() const {
  GroupCost cost = {elements(), spec_, replica_elements};
  for (int64_t& each : cost.replica_elements) each = padded(each);
  if (!replica_elements.empty()) cost.elements = std::ranges::max(cost.replica_elements);
  return cost;
}

std::vector<Range> ParameterGroup::gaps(int64_t slab_elements) const {
  std::vector<Range> filled = {{slab_elements, 0}}, gaps;
  for (const Member& member : members_) filled.push_back(extent_of(member));
  std::ranges::sort(filled, {}, &Range::first);
  int64_t end = 0;
  for (const Range& range : filled) {
    if (range.first > end) gaps.push_back({end, range.first - end});
    end = std::max(end, range.end());
  }
  return gaps;
}

}  // namespace strata::models
