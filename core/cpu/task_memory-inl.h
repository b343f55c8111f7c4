// The memory of a task that takes one head of one document: its scratch, and the rows that it will touch
// next.

#include "core/cpu/vectors-inl.h"
#include "core/cpu/workers.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

// Deals out a thread's scratch in whole cache lines. Without memory, it only counts.
class ScratchDealer {
 public:
  explicit ScratchDealer(float* memory) : memory_(memory) {}

  void operator()(std::initializer_list<float**> buffers, int64_t floats) {
    for (float** buffer : buffers) {
      *buffer = memory_ != nullptr ? memory_ + floats_ : nullptr;
      floats_ += round_up(floats, kCacheLineBytes / sizeof(float));
    }
  }

  int64_t floats() const { return floats_; }

 private:
  float* memory_;
  int64_t floats_ = 0;
};

// Fetches what the next tokens will touch, a few rows at a time between other work. A head's rows lie
// far apart, so the processor does not foresee them.
class Lookahead {
 public:
  void add(const ConstTensor& block) {
    if (!block.empty()) blocks_[count_++] = block;
  }

  HWY_INLINE void advance() {
    if (current_ == count_) return;
    ConstTensor& block = blocks_[current_];
    const int64_t rows = std::min<int64_t>(2, block.rows), element_bytes = size_of(block.dtype);
    for (int64_t row = 0; row < rows; ++row, block.data += block.stride * element_bytes) {
      for (int64_t byte = 0; byte < block.columns * element_bytes; byte += kCacheLineBytes)
        prefetch_far(block.data + byte);
    }
    block.rows -= rows;
    if (block.rows == 0) ++current_;
  }

 private:
  ConstTensor blocks_[8];
  int count_ = 0, current_ = 0;
};

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
