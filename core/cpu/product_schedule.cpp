#include "core/cpu/product_schedule.h"

#include <limits>

namespace strata::cpu {
namespace {

// Packing the factors costs a task about as much as this many more rows and columns would.
constexpr Extent kPackingCost = {32, 16};

}  // namespace

Extent choose_task_size(Extent result, Extent tile, Extent largest, int64_t threads) {
  const int64_t fewest_down = divide_up(result.rows, largest.rows);
  Extent best;
  int64_t least_time = std::numeric_limits<int64_t>::max();
  for (int64_t down = fewest_down; down < fewest_down + threads; ++down) {
    const int64_t rows = round_up(divide_up(result.rows, down), tile.rows);
    for (int64_t columns = tile.columns; columns <= largest.columns; columns += tile.columns) {
      const int64_t tasks = divide_up(result.rows, rows) * divide_up(result.columns, columns);
      const int64_t time =
          divide_up(tasks, threads) * (rows + kPackingCost.rows) * (columns + kPackingCost.columns);
      if (time < least_time) {
        least_time = time;
        best = {rows, columns};
      }
    }
  }
  return best;
}

void StripQueue::assign(const Assignment& assignment, int64_t stages) {
  const std::lock_guard lock(mutex_);
  left_ = assignment;
  stages_ = stages;
  given_rows_ = 0;
}

std::optional<Strip> StripQueue::next() {
  const std::lock_guard lock(mutex_);
  if (given_rows_ == left_.rows) {
    if (left_.stage + 1 >= stages_) return std::nullopt;
    ++left_.stage;
    given_rows_ = 0;
  }
  const Strip strip = {left_.top + given_rows_, std::min(kStripRows, left_.rows - given_rows_), left_.stage};
  given_rows_ += strip.rows;
  return strip;
}

std::optional<Assignment> StripQueue::steal() {
  const std::lock_guard lock(mutex_);
  // Until its second strip, the owner may still be writing the lowest rows for the stage before.
  if (given_rows_ <= kStripRows) return std::nullopt;

  const int64_t rows_per_stage = left_.rows - given_rows_ / (stages_ - left_.stage);
  const int64_t fair_rows = (rows_per_stage - kPackingCost.rows) / 2;
  const int64_t kept_rows = round_up(std::max(given_rows_, left_.rows - fair_rows), kStripRows);
  if (left_.rows - kept_rows < kStripRows) return std::nullopt;

  Assignment stolen = left_;
  stolen.top += kept_rows;
  stolen.rows -= kept_rows;
  left_.rows = kept_rows;
  return stolen;
}

}  // namespace strata::cpu
