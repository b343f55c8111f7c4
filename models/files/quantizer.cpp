#include "models/files/quantizer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <numeric>
#include <set>

#include "core/dynamic8.h"
#include "core/error.h"
#include "core/parallel_for.h"
#include "core/text.h"

namespace strata::models {
namespace {

constexpr int64_t kNf4Block = block_of(Quantization::nf4);
constexpr int64_t kWeightsPerRead = int64_t{1} << 20;

template <size_t N>
constexpr std::array<float, N - 1> midpoints_of(std::span<const float, N> levels) {
  std::array<float, N - 1> midpoints = {};
  for (size_t i = 0; i + 1 < N; ++i) midpoints[i] = (levels[i] + levels[i + 1]) / 2;
  return midpoints;
}

// It compares bits, so a NaN gives a NaN.
float largest_magnitude(std::span<const float> values) {
  int32_t most = 0;
#pragma omp simd reduction(max : most)
  for (size_t i = 0; i < values.size(); ++i)
    most = std::max(most, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  return std::bit_cast<float>(most);
}

// Gives the block's scale, and each value its nearest level.
float quantize_block(std::span<const float> values, uint8_t* codes) {
  constexpr std::array kMidpoints = midpoints_of(std::span(kNf4Levels));
  const float scale = largest_magnitude(values), inverse = 1 / std::max(scale, 1e-38F);
#pragma omp simd
  for (size_t i = 0; i < values.size(); ++i) {
    const float value = values[i] * inverse;
    int32_t code = 0;
#pragma GCC unroll 15
    for (const float midpoint : kMidpoints) code += value > midpoint ? 1 : 0;
    codes[i] = static_cast<uint8_t>(code);
  }
  return scale;
}

// Whether these blocks were in NF4, and have moved a little since. Other weights lie anywhere between two
// levels, and so a quarter of that gap from the nearer one, on average.
bool is_near_levels(std::span<const float> values) {
  constexpr int64_t kFewest = 256, kSampledBlocks = 256;
  const int64_t blocks = std::ssize(values) / kNf4Block;
  double distances = 0;
  int64_t count = 0;
  for (int64_t number = 0; number < blocks; number += divide_up(blocks, kSampledBlocks)) {
    const std::span block = values.subspan(number * kNf4Block, kNf4Block);
    const float scale = largest_magnitude(block);
    for (const float weight : block) {
      // Only the inner levels tell: a block may be all of one size, or all near zero beside an outlier.
      const float value = weight / scale;
      if (!(std::abs(value) > 0.04F && std::abs(value) < 0.85F)) continue;
      const float* above = std::ranges::upper_bound(kNf4Levels, value);
      distances += std::min(above[0] - value, value - above[-1]) / (above[0] - above[-1]);
      ++count;
    }
  }
  const double mean = distances / static_cast<double>(std::max<int64_t>(count, 1));
  return count >= kFewest && mean > 1e-5 && mean < 0.125;
}

// `values` are whole rows from `top` on, and start a block.
void quantize_rows(std::span<const float> values, int64_t top, std::span<float> scales,
                   QuantizedMatrix& into) {
  const int64_t length = into.layout().columns, count = std::ssize(values);
  std::vector<uint8_t> codes(count);
  for (int64_t first = 0; first < count; first += kNf4Block) {
    scales[(top * length + first) / kNf4Block] =
        quantize_block(values.subspan(first, std::min(kNf4Block, count - first)), &codes[first]);
  }
  for (int64_t row = 0; row < count / length; ++row) {
    const uint8_t* from = &codes[row * length];
    uint8_t* to = into.codes(top + row).data();
#pragma omp simd
    for (int64_t pair = 0; pair < length / 2; ++pair) to[pair] = from[2 * pair] | from[2 * pair + 1] << 4;
    if (length % 2 == 1) to[length / 2] = from[length - 1];
  }
}

void quantize_scales(std::vector<float> scales, int threads, QuantizedMatrix& into) {
  const std::span map = levels_of(DType::dynamic8);
  static const std::array midpoints = midpoints_of(map);
  constexpr int64_t kNested = kNestedWeights / kNf4Block;
  const RecordLayout& layout = into.layout();
  const auto offset = static_cast<float>(std::accumulate(scales.begin(), scales.end(), 0.0) /
                                         static_cast<double>(scales.size()));
  std::vector<float> nested(layout.nested_scales);
  std::vector<uint8_t> codes(scales.size());
  parallel_for(layout.nested_scales, threads, [&](int64_t number) {
    const Range own = overlap({number * kNested, kNested}, {0, std::ssize(scales)});
    const std::span values = std::span(scales).subspan(own.first, own.count);
    for (float& value : values) value -= offset;
    nested[number] = largest_magnitude(values);
    const float inverse = 1 / std::max(nested[number], 1e-38F);
    for (int64_t i = own.first; i < own.end(); ++i)
      codes[i] = std::ranges::lower_bound(midpoints, scales[i] * inverse) - midpoints.begin();
  });
  into.set_nested_scales(map, nested, offset);
  for (int64_t row = 0; row < layout.rows; ++row) {
    for (int64_t at = row * layout.columns; uint8_t & code : into.scales(row))
      code = codes[std::exchange(at, at + layout.run) / kNf4Block];
  }
}

}  // namespace

QuantizedMatrix quantize_to_nf4(const Parameter& parameter, int matrix, const ReadParameter& read,
                                int threads) {
  const int64_t rows = parameter.shape[0] / parameter.matrices, length = parameter.row_length();
  const int64_t row_multiple = kNf4Block / std::gcd(kNf4Block, length);  // which hold whole blocks
  const int64_t task_rows = round_up(divide_up(kWeightsPerRead / 16, length), row_multiple);
  const int64_t read_rows = round_up(divide_up(kWeightsPerRead, length), task_rows);
  QuantizedMatrix result(Quantization::nf4, rows, length);
  std::vector<float> scales(divide_up(rows * length, kNf4Block)), values;
  for (int64_t top = 0; top < rows; top += read_rows) {
    const int64_t count = std::min(read_rows, rows - top);
    values.resize(count * length);
    read(parameter, (matrix * rows + top) * length, values);
    if (top == 0 && is_near_levels(values)) {
      throw InputError(
          "Tensor {} lies close to NF4's levels, as in the merged model of a QLoRA run, so model.quantize: "
          "nf4 would round that training away. Set model.quantize=none, or use the original model with the "
          "adapter as model.lora.from.",
          quote(parameter.name));
    }
    parallel_for(divide_up(count, task_rows), threads, [&](int64_t task) {
      const Range own = overlap({task * task_rows, task_rows}, {0, count});
      quantize_rows(std::span(values).subspan(own.first * length, own.count * length), top + own.first,
                    scales, result);
    });
  }
  if (!std::isfinite(largest_magnitude(scales))) {
    throw InputError(
        "Tensor {} has a weight that is not finite, so it cannot be quantized. Use a sound copy "
        "of the model.",
        quote(parameter.name));
  }
  quantize_scales(std::move(scales), threads, result);
  return result;
}

const QuantizedMatrix& Quantizer::load(const Parameter& parameter, int matrix) {
  if (held_ && held_name_.first == parameter.name && held_name_.second == matrix) return *held_;
  held_.reset();
  held_name_ = {parameter.name, matrix};
  if (stored_) held_ = stored_(parameter, matrix);
  if (to_nf4_ && held_ && held_->layout().format == Quantization::fp8) held_.reset();
  if (to_nf4_ && !held_) held_ = quantize_to_nf4(parameter, matrix, floats_, threads_);
  if (held_) return *held_;
  throw InputError(
      "Tensor {} has no scales, though the quantization_config in config.json says that it is quantized. Use "
      "the config.json of these weights, or set model.quantize to none.",
      quote(parameter.name));
}

const QuantizedMatrix& Quantizer::operator()(const Parameter& parameter, int matrix) {
  const QuantizedMatrix& loaded = load(parameter, matrix);
  if (loaded.layout().format == parameter.quantization) return loaded;
  throw InputError(
      "Tensor {} is not quantized as the quantization_config in config.json says. Use the config.json of "
      "these weights, or set model.quantize to none.",
      quote(parameter.name));
}

void Quantizer::decode(const Parameter& parameter, int64_t first, std::span<float> values) {
  const int64_t size = parameter.elements() / parameter.matrices;
  for (int matrix = 0; matrix < parameter.matrices; ++matrix) {
    const Range run = overlap({first, std::ssize(values)}, {matrix * size, size});
    if (!run.empty())
      load(parameter, matrix).decode(run.first - matrix * size, values.subspan(run.first - first, run.count));
  }
}

ReadParameter through_nf4(const std::vector<Parameter>& parameters, const ReadParameter& floats,
                          const ReadQuantized& stored, int threads) {
  const auto names = std::make_shared<std::set<std::string>>();
  for (const Parameter& parameter : parameters) {
    if (parameter.quantization) names->insert(parameter.name);
  }
  return [names, floats, quantizer = std::make_shared<Quantizer>(floats, stored, true, threads)](
             const Parameter& parameter, int64_t first, std::span<float> values) {
    names->contains(parameter.name) ? quantizer->decode(parameter, first, values)
                                    : floats(parameter, first, values);
  };
}

}  // namespace strata::models
