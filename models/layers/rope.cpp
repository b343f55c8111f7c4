#include "models/layers/rope.h"

#include <cmath>

namespace strata::models {

int64_t floats_per_position(const RopeSpec& rope) {
  return 2 * (std::ssize(rope.frequencies) + std::ssize(rope.long_frequencies));
}

std::vector<float> rope_table(const RopeSpec& rope, int64_t positions) {
  std::vector<float> table(positions * floats_per_position(rope));
  float* row = table.data();
  for (const std::vector<float>* frequencies : {&rope.frequencies, &rope.long_frequencies}) {
    const int64_t half = std::ssize(*frequencies);
    for (int64_t position = 0; position < positions; ++position, row += 2 * half) {
      const int64_t contexts = rope.query_growth == 0 ? 0 : position / rope.context;
      const float amplitude =
          rope.amplitude * (1 + rope.query_growth * std::log1p(static_cast<float>(contexts)));
      for (int64_t i = 0; i < half; ++i) {
        const float angle = static_cast<float>(position) * (*frequencies)[i];
        row[i] = amplitude * std::cos(angle);
        row[half + i] = amplitude * std::sin(angle);
      }
    }
  }
  return table;
}

Rope::Rope(const RopeSpec& spec, int64_t head_size, Model& model)
    : start_(model.add_rope(spec)),
      floats_(floats_per_position(spec)),
      rotated_(2 * std::ssize(spec.frequencies)),
      head_size_(head_size) {}

ops::Rope Rope::op(const UnitContext& context, Tensor heads, bool backward) const {
  const int64_t length = context.shape.sequence_length;
  const auto table = ConstTensor::matrix(context.constants.data + start_ * length * size_of(DType::f32),
                                         DType::f32, length * floats_ / rotated_, rotated_);
  return {.x = heads,
          .positions = context.batch.positions,
          .table = table,
          .backward = backward,
          .head_size = head_size_};
}

}  // namespace strata::models
