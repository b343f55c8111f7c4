#pragma once

// How the kernels of a mixture of experts read ops::ExpertRows.

#include <algorithm>
#include <cstdint>

#include "core/expert_ops.h"

namespace strata::cpu {

// The rows of these experts that lie in the window.
inline Range rows_of(const ops::ExpertRows& rows, Range experts) {
  const int32_t* offsets = rows.offsets.as<int32_t>();
  return overlap({offsets[experts.first], offsets[experts.end()] - offsets[experts.first]}, rows.window);
}

inline Range all_rows(const ops::ExpertRows& rows) {
  return rows_of(rows, {0, rows.experts()});
}

inline int64_t expert_of(const ops::ExpertRows& rows, int64_t row) {
  const int32_t* ends = rows.offsets.as<int32_t>() + 1;
  return std::upper_bound(ends, ends + rows.experts(), row) - ends;
}

inline int64_t token_of(const ops::ExpertRows& rows, int64_t row) {
  return rows.routes.as<int32_t>()[row] / static_cast<int32_t>(rows.chosen);
}

// The element of a [T, k] fp32 matrix that belongs to a row's route.
template <typename Byte>
auto& route_element(const TensorView<Byte>& matrix, const ops::ExpertRows& rows, int64_t row) {
  const int32_t route = rows.routes.as<int32_t>()[row], chosen = static_cast<int32_t>(rows.chosen);
  return matrix.template as<float>()[route / chosen * matrix.stride + route % chosen];
}

}  // namespace strata::cpu
