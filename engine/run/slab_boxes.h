#pragma once

// Between a rank's slabs and the whole tensors of a checkpoint.

#include <algorithm>
#include <string_view>
#include <vector>

#include "checkpoint/manifest.h"
#include "models/parameter_group.h"
#include "parallel/program.h"

namespace strata::engine {

// A rectangle of a parameter, and where it lies in a slab.
struct SlabBox {
  const models::Parameter* parameter = nullptr;
  checkpoint::Box box;
  int64_t first = 0;
  int64_t row_stride = 0;
};

// All that these elements of the slab hold, but for padding.
inline std::vector<SlabBox> boxes_in(const models::ParameterGroup& group, Range elements) {
  std::vector<SlabBox> all;
  for (const models::ParameterGroup::Member& member : group.members()) {
    const models::Piece& piece = member.piece;
    const Range extent = group.extent_of(member);
    for (const auto& [rows, padded] :
         checkpoint::boxes_of(overlap(extent, elements).from(extent.first), piece.room_columns)) {
      const Range columns = overlap(padded, {0, piece.columns.count});
      if (columns.empty()) continue;
      all.push_back({&piece.parameter,
                     {rows.from(-piece.rows.first), columns.from(-piece.columns.first)},
                     extent.first + rows.first * piece.room_columns + columns.first,
                     piece.room_columns});
    }
  }
  std::sort(all.begin(), all.end(), [](const SlabBox& a, const SlabBox& b) { return a.first < b.first; });
  return all;
}

// What a checkpoint calls the state in this buffer, or in this chunk of one.
inline std::string_view kind_of(BufferId id, const Program& program, const OptimizerState& state) {
  const std::vector<BufferId>& own = program.state.groups[program.buffers[id].owner].optimizer;
  const auto found = std::ranges::find(own, program.original(id));
  return found == own.end() ? checkpoint::kWeights : state.tensors[found - own.begin()].name;
}

}  // namespace strata::engine
