#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/range.h"
#include "core/tensor.h"
#include "core/unit_cost.h"
#include "models/parameter.h"

namespace strata::models {

// A matrix or vector in a group. The default is absent, and binds to an empty view.
struct ParameterView {
  int64_t rows = 0;
  int64_t columns = 0;
  bool decayed = false;
  int64_t offset = 0;          // among the group's decayed elements, or among the rest
  GroupSpec spec = kMatrices;  // tells its group from the others of a unit

  // In a quantized group: which of its ParameterGroup::layouts are the view's QuantizedWeight::parts.
  Range parts;

  bool frozen() const { return spec.frozen; }
};

// The part of a parameter that one rank holds, and the room it has; what it does not fill is zeros. A vector
// counts as one column.
struct Piece {
  Parameter parameter;
  Range rows, columns;
  int64_t room_rows = 0;
  int64_t room_columns = 0;

  static Piece whole(const Parameter& parameter);
  static Piece of_rows(const Parameter& parameter, Range rows, int64_t room);
  static Piece of_columns(const Parameter& parameter, Range columns, int64_t room);

  // Of a quantized one, for each of its parameter's matrices.
  std::vector<RecordLayout> records() const;
};

// Parameters that are placed, moved, updated and saved as one slab. Decayed ones come first, so that one
// kernel updates them all. The gaps between parameters hold zeros, and their gradients are zero.
class ParameterGroup {
 public:
  static constexpr int64_t kAlignmentElements = 128;  // 256 bytes of bf16, which cuBLAS likes best

  struct Member {
    Piece piece;
    ParameterView view;  // [piece.rows.count, piece.room_columns]

    // In a quantized group each member is one record, of that one of its parameter's Parameter::matrices.
    int matrix = 0;
  };

  explicit ParameterGroup(const GroupSpec& spec) : spec_(spec) {}

  // Stacks the pieces, so that one product serves them all: matrices by rows, vectors end to end. Rows
  // of zeros are added up to a multiple of `row_multiple`.
  ParameterView declare(std::vector<Piece> stack, int64_t row_multiple = 1);

  // The same for a quantized group, with matrices that have a Parameter::quantization.
  ParameterView declare_quantized(const std::vector<Piece>& stack);
  std::span<const RecordLayout> layouts(const ParameterView& view) const {
    return std::span(layouts_).subspan(view.parts.first, view.parts.count);
  }
  int64_t largest_quantized() const { return largest_quantized_; }  // the most elements of such a stack

  const GroupSpec& spec() const { return spec_; }
  bool frozen() const { return spec_.frozen; }
  const std::vector<Member>& members() const { return members_; }
  int64_t offset_of(const ParameterView& view) const {
    return view.offset + (view.decayed ? 0 : decayed_elements_);
  }
  int64_t decayed_elements() const { return decayed_elements_; }

  // A multiple of 4 KiB in any dtype.
  int64_t elements() const { return padded(decayed_elements_ + other_elements_); }
  GroupCost cost() const;

  // Where a member lies in the slab, and where none does.
  Range extent_of(const Member& member) const {
    return {offset_of(member.view), spec_.is_quantized() ? words_of(layouts(member.view).front())
                                                         : member.view.rows * member.view.columns};
  }
  static int64_t words_of(const RecordLayout& record) { return record.bytes() / size_of(DType::i32); }
  std::vector<Range> gaps(int64_t slab_elements) const;

  std::vector<int64_t> replica_elements;  // as in GroupCost, before the last padding

 private:
  static int64_t padded(int64_t elements) { return round_up(std::max<int64_t>(elements, 1), 2048); }

  GroupSpec spec_;
  std::vector<Member> members_;
  int64_t decayed_elements_ = 0;
  int64_t other_elements_ = 0;
  std::vector<RecordLayout> layouts_;  // for each member
  int64_t largest_quantized_ = 0;
};

// A group with the memory that holds it during one call of a unit.
struct BoundGroup {
  const ParameterGroup* group = nullptr;
  ConstTensor weights;      // the whole slab, in the working dtype; empty in backward_weights
  Tensor gradients;         // the whole slab, fp32; empty unless the call computes some
  bool accumulate = false;  // false when the gradients hold garbage

  ConstTensor weight(const ParameterView& view) const { return part_of_slab(weights, view); }
  QuantizedWeight quantized(const ParameterView& view) const {
    if (view.parts.empty() || weights.empty()) return {};
    return {weights.data + group->offset_of(view) * size_of(weights.dtype), group->layouts(view)};
  }
  Tensor gradient(const ParameterView& view) const {
    return view.frozen() ? Tensor() : part_of_slab(gradients, view);
  }

 private:
  template <typename View>
  View part_of_slab(const View& slab, const ParameterView& view) const {
    if (view.rows == 0 || slab.empty()) return {};
    return View::matrix(slab.data + group->offset_of(view) * size_of(slab.dtype), slab.dtype, view.rows,
                        view.columns);
  }
};

}  // namespace strata::models
