// A warp expands a piece of a row at a time. Each lane writes whole packs, beside its neighbours'.

#include <cuda_fp16.h>

#include <variant>

#include "core/cuda/experts/rows.cuh"
#include "core/cuda/kernels/dequantize.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"

namespace strata::cuda {

constexpr int kLanePacks = 4;  // in a piece; their loads are in flight together
constexpr int kLevels = 16;

// A RecordLayout, with its offsets from the start of an expert's records.
struct RecordPart {
  Quantization format;
  unsigned first_row, end_row;
  unsigned run;
  int run_shift;  // -1 unless `run` is a power of two
  int64_t last_nested;
  int64_t header, map, nested, scales, codes;
  int64_t scale_stride, code_stride;
};

// Some neighbouring parts of each expert. A dense weight is one expert.
struct Expansion {
  static constexpr int kMostParts = 8;

  View<const uint8_t> records;  // a row for each expert
  experts::Rows rows;           // without offsets for a dense weight
  unsigned expert_rows;         // of the weight
  int count = 0;
  RecordPart parts[kMostParts] = {};
  float levels[2 * kLevels] = {};  // NF4's, and then MXFP4's

  auto views() { return std::tie(records, rows.offsets, rows.routes); }
};

namespace {

template <typename T>
__device__ __forceinline__ T field_at(const uint8_t* records, int64_t offset) {
  return *reinterpret_cast<const T*>(records + offset);
}

// One row of a record.
class RecordRow {
 public:
  __device__ RecordRow(const RecordPart& part, const uint8_t* records, int64_t row)
      : part_(part),
        records_(records),
        codes_(records + part.codes + row * part.code_stride),
        scales_(records + part.scales + row * part.scale_stride),
        origin_(field_at<int64_t>(records, part.header + offsetof(RecordHeader, origin)) +
                row * field_at<int64_t>(records, part.header + offsetof(RecordHeader, stride))),
        offset_(field_at<float>(records, part.header + offsetof(RecordHeader, offset))),
        decoded_as_(field_at<DType>(records, part.header + offsetof(RecordHeader, decoded_as))) {}

  // N neighbours' codes, the first in the lowest bits.
  template <int N>
  __device__ uint64_t codes(unsigned column) const {
    if (part_.format == Quantization::fp8) {
      using Bytes = std::conditional_t<N == 8, uint64_t, std::conditional_t<N == 4, uint32_t, uint8_t>>;
      return field_at<Bytes>(codes_, column);
    }
    using Nibbles = std::conditional_t<N == 8, uint32_t, std::conditional_t<N == 4, uint16_t, uint8_t>>;
    return field_at<Nibbles>(codes_, column / 2) >> (N == 1 ? 4 * (column % 2) : 0);
  }

  __device__ float scale(unsigned column) const {
    const unsigned index = part_.run_shift >= 0 ? column >> part_.run_shift : column / part_.run;
    if (part_.format == Quantization::mxfp4)
      return __uint_as_float(max(static_cast<unsigned>(scales_[index]) << 23, 1U << 22));
    if (part_.format != Quantization::nf4) return field_at<float>(scales_, 4 * int64_t{index});
    const auto block =
        static_cast<int64_t>(static_cast<uint64_t>(origin_ + index * part_.run) / kNestedWeights);
    const int64_t nested = block < part_.last_nested ? block : part_.last_nested;
    return __fadd_rn(__fmul_rn(field_at<float>(records_, part_.map + 4 * int64_t{scales_[index]}),
                               field_at<float>(records_, part_.nested + 4 * nested)),
                     offset_);
  }

  // Rounded in `decoded_as`, unless storing them as T does that.
  template <typename T, int N>
  __device__ Floats<N> weights(uint64_t codes, float scale, const float* levels) const {
    Floats<N> values;
    if (part_.format == Quantization::fp8) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = fp8_level(static_cast<unsigned>(codes >> (8 * i)));
    } else {
      if (part_.format == Quantization::mxfp4) levels += kLevels;
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = levels[(static_cast<unsigned>(codes) >> (4 * i)) % kLevels];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = __fmul_rn(values[i], scale);
    if (decoded_as_ == DType::f16) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = __half2float(__float2half_rn(values[i]));
    }
    return decoded_as_ == DType::bf16 && !std::is_same_v<T, Bf16> ? unpack(pack_as<Bf16>(values)) : values;
  }

 private:
  // Moved into the bits of an fp32, the lowest byte's E4M3 is 2^120 times too small.
  __device__ static float fp8_level(unsigned code) {
    if ((code & 0x7f) == 0x7f) return __uint_as_float(0x7fffffffU);
    return __fmul_rn(__uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20), 0x1p120F);
  }

  RecordPart part_;
  const uint8_t *records_, *codes_, *scales_;
  int64_t origin_;
  float offset_;
  DType decoded_as_;
};

template <int N>
constexpr int kPieceColumns = kLanePacks* kWarpSize* N;

// N divides the columns and each run.
template <typename T, int N>
__global__ void dequantize_pieces(const Expansion work, View<T> weight) {
  const bool is_grouped = work.rows.offsets.data != nullptr;
  if (is_grouped && work.rows.begin() == work.rows.end()) return;
  __shared__ float levels[2 * kLevels];
  if (threadIdx.x < 2 * kLevels) levels[threadIdx.x] = work.levels[threadIdx.x];
  __syncthreads();

  const auto columns = static_cast<unsigned>(weight.columns);
  const unsigned across = (columns + kPieceColumns<N> - 1) / kPieceColumns<N>;
  const unsigned top = work.parts[0].first_row, height = work.parts[work.count - 1].end_row - top;
  const unsigned pieces = static_cast<unsigned>(work.records.rows) * height * across;
  for (unsigned piece = experts::warp_in_grid(); piece < pieces; piece += experts::warps_in_grid()) {
    const int expert = static_cast<int>(piece / across / height);
    if (is_grouped && work.rows.start(expert) == work.rows.start(expert + 1)) continue;
    const unsigned row = top + piece / across % height;
    int part = 0;
    while (row >= work.parts[part].end_row) ++part;
    const RecordRow from(work.parts[part], work.records.row(expert), row - work.parts[part].first_row);
    T* to = weight.row(int64_t{expert} * work.expert_rows + row);

    const unsigned first = piece % across * kPieceColumns<N> + threadIdx.x % kWarpSize * N;
    uint64_t codes[kLanePacks] = {};
    float scales[kLanePacks] = {};
#pragma unroll
    for (unsigned i = 0; i < kLanePacks; ++i) {
      if (const unsigned column = first + i * kWarpSize * N; column < columns) {
        codes[i] = from.codes<N>(column);
        scales[i] = from.scale(column);
      }
    }
#pragma unroll
    for (unsigned i = 0; i < kLanePacks; ++i) {
      if (const unsigned column = first + i * kWarpSize * N; column < columns)
        store(to + column, from.weights<T, N>(codes[i], scales[i], levels));
    }
  }
}

RecordPart placed_part(const RecordLayout& layout, int64_t first_row, int64_t start) {
  const auto run = static_cast<unsigned>(layout.run);
  return {.format = layout.format,
          .first_row = static_cast<unsigned>(first_row),
          .end_row = static_cast<unsigned>(first_row + layout.rows),
          .run = run,
          .run_shift = (run & (run - 1)) == 0 ? __builtin_ctz(run) : -1,
          .last_nested = layout.nested_scales - 1,
          .header = start,
          .map = start + layout.map_offset(),
          .nested = start + layout.nested_offset(),
          .scales = start + layout.scales_offset(),
          .codes = start + layout.codes_offset(),
          .scale_stride = layout.scales_in_row() * layout.scale_bytes(),
          .code_stride = layout.code_bytes_in_row()};
}

void launch_expansion(const Expansion& work, const Tensor& weight, const LaunchContext& context) {
  const int64_t width = pack_width(weight.dtype);
  const bool packed = weight.columns % width == 0 &&
                      std::all_of(work.parts, work.parts + work.count,
                                  [&](const RecordPart& part) { return part.run % width == 0; });
  with_access(weight.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    const int64_t pieces = weight.rows * divide_up(weight.columns, kPieceColumns<N>);
    STRATA_CHECK(pieces <= std::numeric_limits<int32_t>::max() && weight.columns <= kMaxRowColumns);
    launch("dequantize", dequantize_pieces<T, N>, experts::warps_for(pieces, context.gpu), context.stream,
           work, weight);
  });
}

void expand(const QuantizedWeight& quantized, const ops::ExpertRows& rows, const Tensor& weight,
            const LaunchContext& context) {
  const int64_t bytes = quantized.bytes(), height = quantized.rows();
  Expansion work = {{reinterpret_cast<const uint8_t*>(quantized.records), weight.rows / height, bytes, bytes},
                    experts::Rows(rows),
                    static_cast<unsigned>(height)};
  std::copy(kNf4Levels.begin(), kNf4Levels.end(), work.levels);
  std::copy(kMxfp4Levels.begin(), kMxfp4Levels.end(), work.levels + kLevels);
  int64_t row = 0, start = 0;
  for (const RecordLayout& layout : quantized.parts) {
    if (layout.rows > 0) work.parts[work.count++] = placed_part(layout, row, start);
    row += layout.rows;
    start += layout.bytes();
    if (work.count == Expansion::kMostParts || (row == height && work.count > 0)) {
      launch_expansion(work, weight, context);
      work.count = 0;
    }
  }
}

// Calls action(product) if the op is one, and has a quantized weight.
template <typename AnyOp, typename Action>
void if_quantized(AnyOp& op, const Action& action) {
  const auto visit = [&](auto* product) {
    if (product != nullptr && !product->quantized.empty() && !product->weight.empty()) action(*product);
  };
  visit(std::get_if<ops::Linear>(&op));
  visit(std::get_if<ops::LinearBackwardInput>(&op));
  visit(std::get_if<ops::GroupedLinear>(&op));
}

}  // namespace

int64_t dequantized_bytes(const Op& op) {
  int64_t bytes = 0;
  if_quantized(op, [&](const auto& product) {
    bytes = ScratchSpace::cost(product.weight.elements() * size_of(product.weight.dtype));
  });
  return bytes;
}

Op dequantize(const Op& op, const LaunchContext& context) {
  Op plain = op;
  const auto* grouped = std::get_if<ops::GroupedLinear>(&op);
  if_quantized(plain, [&](auto& product) {
    const Tensor weight =
        ScratchSpace(context.scratch).take(product.weight.dtype, product.weight.rows, product.weight.columns);
    expand(product.quantized, grouped != nullptr ? grouped->rows : ops::ExpertRows{}, weight, context);
    product.weight = weight;
    product.quantized = {};
  });
  return plain;
}

void preload_dequantize() {
  for_each_access([]<typename T, int N>(Access<T, N>) { preload(dequantize_pieces<T, N>); });
}

}  // namespace strata::cuda
