#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "core/quantized.h"
#include "models/parameter.h"

namespace strata::models {

// What ends the refusal of another quantization.
constexpr char kQuantizationAdvice[] =
    "Strata reads bitsandbytes' NF4, gpt-oss's MXFP4 and FP8: use such a release, or the model's unquantized "
    "one, with model.quantize: nf4 if memory is short.";

// Copies those 4-bit codes of a row, of which the first of two is the low nibble, to the start of another.
void copy_nibbles(const uint8_t* from, Range columns, uint8_t* to);

// One whole matrix, as one record on the host.
class QuantizedMatrix {
 public:
  // All zeros, for the caller to fill.
  QuantizedMatrix(Quantization format, int64_t rows, int64_t columns, DType decoded_as = DType::f32);

  const RecordLayout& layout() const { return layout_; }
  std::span<uint8_t> codes(int64_t row);
  std::span<uint8_t> scales(int64_t row);  // the bytes of layout().scales_in_row() of them
  void set_nested_scales(std::span<const float, 256> map, std::span<const float> scales, float offset);

  // Elements [first, first + values.size()).
  void decode(int64_t first, std::span<float> values) const;

  // A record of some of it. Where `layout` has more room, the weights are zero.
  std::vector<std::byte> cut(Range rows, Range columns, const RecordLayout& layout) const;

 private:
  RecordLayout layout_;
  std::vector<std::byte> record_;
};

// One of a parameter's Parameter::matrices as its files hold it, or nothing if they hold floats.
using ReadQuantized = std::function<std::optional<QuantizedMatrix>(const Parameter& parameter, int matrix)>;

}  // namespace strata::models
