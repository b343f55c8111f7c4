#include "core/cpu/cpu_communicator.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/cpu/cpu_stream.h"
#include "core/error.h"

namespace strata::cpu {
namespace {

// Each round waits for the peers' threads to get a core, so rounds are as long as the last cache allows.
constexpr int64_t kLargestSlotBytes = int64_t{4} << 20;
constexpr int64_t kAllSlotsBytes = int64_t{16} << 20;

using Offsets = std::vector<int64_t>;  // as in Collective

template <typename Byte>
TensorView<Byte> part(TensorView<Byte> full, const Offsets& offsets, int rank) {
  return full.slice_columns(offsets[rank], offsets[rank + 1] - offsets[rank]);
}

// As much of [first, first + count) as `x` has.
template <typename Byte>
TensorView<Byte> clipped(TensorView<Byte> x, int64_t first, int64_t count) {
  first = std::min(first, x.columns);
  return x.slice_columns(first, std::min(count, x.columns - first));
}

Offsets even_offsets(int64_t count, int ranks) {
  Offsets offsets(ranks + 1);
  for (int rank = 0; rank <= ranks; ++rank) offsets[rank] = std::min(count, rank * divide_up(count, ranks));
  return offsets;
}

// uint16_t stands for bf16.
template <typename Stored>
auto widen(Stored value) {
  if constexpr (std::is_same_v<Stored, uint16_t>) {
    return bf16_to_float(value);
  } else if constexpr (std::is_same_v<Stored, int32_t>) {
    return int64_t{value};
  } else {
    return value;
  }
}

template <typename Stored, typename Wide>
Stored narrow(Wide value) {
  if constexpr (std::is_same_v<Stored, uint16_t>) {
    return float_to_bf16(value);
  } else {
    return static_cast<Stored>(value);
  }
}

// `result` may be one of the terms.
template <typename Stored, typename Combine>
void fold(const std::vector<ConstTensor>& terms, Tensor result, Combine combine) {
  constexpr int64_t kBlock = 1024;
  decltype(widen(Stored{})) block[kBlock];
  for (int64_t first = 0; first < result.columns; first += kBlock) {
    const int64_t count = std::min(kBlock, result.columns - first);
    const Stored* term = terms[0].as<Stored>() + first;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) block[i] = widen(term[i]);
    for (size_t rank = 1; rank < terms.size(); ++rank) {
      term = terms[rank].as<Stored>() + first;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) block[i] = combine(block[i], widen(term[i]));
    }
    Stored* out = result.as<Stored>() + first;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = narrow<Stored>(block[i]);
  }
}

template <typename Combine>
void fold_any(const std::vector<ConstTensor>& terms, Tensor result, Combine combine) {
  if (result.dtype == DType::bf16) return fold<uint16_t>(terms, result, combine);
  if (result.dtype == DType::i32) return fold<int32_t>(terms, result, combine);
  if (result.dtype == DType::f64) return fold<double>(terms, result, combine);
  STRATA_CHECK(result.dtype == DType::f32);
  fold<float>(terms, result, combine);
}

class CpuCommunicator final : public Communicator {
 public:
  explicit CpuCommunicator(std::unique_ptr<RankGroup> ranks)
      : Communicator(std::move(ranks)),
        slot_bytes_(std::min(kLargestSlotBytes, round_up(kAllSlotsBytes / size(), 4096))),
        slots_(std::make_unique_for_overwrite<std::byte[]>(slot_bytes_ * size())) {}

 private:
  // A collective runs on the thread of its stream, so one on the compute stream involves no other thread.
  void launch(const Collective& collective, Stream& stream) override {
    dynamic_cast<CpuStream&>(stream).call([this, collective] { run(collective); });
  }

  // Returns when this rank's part is done.
  void run(const Collective& collective) {
    const std::string purpose = collective.describe();
    const Tensor& output = collective.output;
    const Offsets even = even_offsets(output.columns, size());
    const Tensor own = part(output, even, rank());
    switch (collective.kind) {
      case Collective::Kind::all_reduce:
        reduce(output, own, even, collective.reduction, purpose);
        return gather(own, output, even, purpose);
      case Collective::Kind::all_gather:
        return gather(collective.input, output, collective.offsets, purpose);
      case Collective::Kind::reduce_scatter:
        return reduce(collective.input, output, collective.offsets, collective.reduction, purpose);
      case Collective::Kind::exchange:
        return group().transfer(collective.sends, collective.receives, purpose);
    }
  }

  void gather(ConstTensor shard, Tensor full, const Offsets& offsets, std::string_view purpose) {
    const Tensor own = part(full, offsets, rank());
    if (!own.empty() && own.data != shard.data) std::memcpy(own.data, shard.data, own.extent_bytes());
    std::vector<Send> sends;
    std::vector<Receive> receives;
    // Each rank starts at its neighbour, so that they do not all turn to rank 0 first.
    for (int step = 1; step < size(); ++step) {
      const int peer = (rank() + step) % size();
      sends.push_back({own, peer});
      receives.push_back({part(full, offsets, peer), peer});
    }
    group().transfer(sends, receives, purpose);
  }

  void reduce(ConstTensor full, Tensor shard, const Offsets& offsets, Reduction reduction,
              std::string_view purpose) {
    const int64_t slot = slot_bytes_ / size_of(full.dtype);
    int64_t longest = 0;
    for (int peer = 0; peer < size(); ++peer) longest = std::max(longest, offsets[peer + 1] - offsets[peer]);

    std::vector<ConstTensor> terms(size());
    for (int64_t first = 0; first < longest; first += slot) {
      const ConstTensor own = clipped(part(full, offsets, rank()), first, slot);
      terms[rank()] = own;
      std::vector<Send> sends;
      std::vector<Receive> receives;
      for (int step = 1; step < size(); ++step) {
        const int peer = (rank() + step) % size();
        sends.push_back({clipped(part(full, offsets, peer), first, slot), peer});
        receives.push_back({Tensor::vector(&slots_[peer * slot_bytes_], full.dtype, own.columns), peer});
        terms[peer] = receives.back().to;
      }
      group().transfer(sends, receives, purpose);

      const Tensor result = clipped(shard, first, slot);
      if (result.empty()) continue;
      if (reduction == Reduction::sum) {
        fold_any(terms, result, [](auto a, auto b) { return a + b; });
      } else {
        fold_any(terms, result, [](auto a, auto b) { return a < b ? b : a; });
      }
    }
  }

  int64_t slot_bytes_;
  std::unique_ptr<std::byte[]> slots_;  // one for each rank's values on their way to being reduced
};

}  // namespace

std::unique_ptr<Communicator> open_cpu_communicator(std::unique_ptr<RankGroup> group) {
  return std::make_unique<CpuCommunicator>(std::move(group));
}

}  // namespace strata::cpu
