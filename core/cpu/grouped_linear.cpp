// The experts' products. Each task is a rectangle of one expert's result, which one thread multiplies alone.
// An element's terms are added in an order that depends only on their number, so any cut gives the same bits.

#include <algorithm>
#include <functional>
#include <span>

#include "core/cpu/expert_rows.h"
#include "core/cpu/kernels.h"
#include "core/cpu/product.h"
#include "core/cpu/product_schedule.h"

namespace strata::cpu {
namespace {

constexpr Extent kGroupedTile = {kStripRows, 96};  // whole tiles with every instruction set
constexpr Extent kLargestGroupedTask = {1024, 768};

// How one expert's result is cut.
struct ExpertCut {
  int64_t expert = 0;
  Range rows;  // of the routes
  Extent result, size;
  int64_t end_task = 0;
};

struct ExpertTask {
  int64_t expert = 0;
  Range rows;          // all the expert's
  Range down, across;  // of its result
};

// Empty unless they lie together.
std::span<const std::byte> bytes_of_b(const Product& product) {
  const auto& [b, picks] = product.b;
  if (picks != nullptr || !b.contiguous()) return {};
  if (!product.quantized_b.empty()) return codes_of(product.quantized_b, b.rows);
  return {b.data, static_cast<size_t>(b.extent_bytes())};
}

// The scratch holds each expert's cut, each row's token, and for each thread a product's memory.
class GroupedProduct {
 public:
  static int64_t scratch_bytes(const ops::ExpertRows& rows, DType result, int threads) {
    return shared_bytes(rows) + threads * thread_bytes(result);
  }

  // An expert's result has the extent result_of(its rows), which is 0 high if there is nothing to do.
  template <typename ResultOf>
  GroupedProduct(const ops::ExpertRows& rows, DType result, const Workers& workers, const ResultOf& result_of)
      : rows_(rows),
        result_(result),
        workers_(workers),
        cuts_(workers.scratch<ExpertCut>(), rows.experts()),
        tokens_(reinterpret_cast<int32_t*>(cuts_.data() + cuts_.size())) {
    const Range all = all_rows(rows);
    for (int64_t row = all.first; row < all.end(); ++row)
      tokens_[row - rows.window.first] = static_cast<int32_t>(token_of(rows, row));

    // The busiest experts go first, and no task is much more than half of a thread's share. So the threads
    // end together.
    for (int64_t e = 0; e < rows.experts(); ++e) cuts_[e] = {e, rows_of(rows, {e, 1})};
    std::ranges::sort(cuts_, std::greater(), [](const ExpertCut& cut) { return cut.rows.count; });
    const int64_t threads = workers.threads();
    for (ExpertCut& cut : cuts_) {
      cut.result = result_of(cut.rows.count);
      if (cut.result.rows > 0) {
        const int64_t parts =
            cut.rows.empty() ? 1 : std::min(divide_up(2 * threads * cut.rows.count, all.count), threads);
        cut.size = choose_task_size(cut.result, kGroupedTile, kLargestGroupedTask, parts);
        tasks_ += divide_up(cut.result.rows, cut.size.rows) * divide_up(cut.result.columns, cut.size.columns);
      }
      cut.end_task = tasks_;
    }
  }

  // Some rows of an operand, which may have the tokens' rows instead.
  Factor rows_of_operand(const ConstTensor& matrix, bool gathers, Range rows) const {
    const int64_t first = rows.first - rows_.window.first;
    return gathers ? Factor(matrix.slice_rows(0, rows.count), tokens_ + first)
                   : matrix.slice_rows(first, rows.count);
  }

  // Multiplies product_of(task) for each task, and then calls finish(task).
  template <typename ProductOf, typename Finish>
  void run(const ProductOf& product_of, const Finish& finish) const {
    workers_.for_each_task(tasks_, [&](int64_t index, int thread) {
      const ExpertTask own = task(index);
      Product product = product_of(own);
      product.is_cold = true;
      if (const int64_t likely_next = index + workers_.threads(); likely_next < tasks_)
        product.upcoming = bytes_of_b(product_of(task(likely_next)));
      std::byte* memory = workers_.scratch<std::byte>() + scratch_bytes(rows_, result_, thread);
      multiply(product, workers_.alone({memory, static_cast<size_t>(thread_bytes(result_))}));
      finish(own);
    });
  }

 private:
  static int64_t shared_bytes(const ops::ExpertRows& rows) {
    return round_up(rows.experts() * int64_t{sizeof(ExpertCut)} + rows.window.count * size_of(DType::i32),
                    kCacheLineBytes);
  }
  static int64_t thread_bytes(DType result) {
    return round_up(product_scratch_bytes(result, 1), kCacheLineBytes);
  }

  ExpertTask task(int64_t index) const {
    const ExpertCut& cut = *std::ranges::upper_bound(cuts_, index, {}, &ExpertCut::end_task);
    const auto [height, width] = cut.size;
    const int64_t across = divide_up(cut.result.columns, width);
    index -= cut.end_task - divide_up(cut.result.rows, height) * across;
    return {cut.expert, cut.rows, overlap({index / across * height, height}, {0, cut.result.rows}),
            overlap({index % across * width, width}, {0, cut.result.columns})};
  }

  const ops::ExpertRows& rows_;
  DType result_;
  const Workers& workers_;
  std::span<ExpertCut> cuts_;
  int32_t* tokens_;
  int64_t tasks_ = 0;
};

void sum_bias_gradient(const ops::GroupedLinearBackwardWeights& op, const ExpertTask& task) {
  float* sums = op.dbias.as<float>() + task.expert * op.dy.columns + task.down.first;
  if (!op.accumulate) std::fill_n(sums, task.down.count, 0.0F);
  const ConstTensor dy = op.dy.slice_columns(task.down);
  float values[kLargestGroupedTask.rows];
  for (int64_t row = task.rows.first; row < task.rows.end(); ++row) {
    const float weight = op.weights.empty() ? 1 : route_element(op.weights, op.rows, row);
    const int64_t source = op.gathers_dy ? token_of(op.rows, row) : row - op.rows.window.first;
    decode_floats(dy.slice_rows(source, 1).data, dy.dtype, dy.columns, values);
#pragma omp simd
    for (int64_t i = 0; i < dy.columns; ++i) sums[i] += weight * values[i];
  }
}

}  // namespace

void run(const ops::GroupedLinear& op, const Workers& workers) {
  const GroupedProduct grouped(op.rows, op.y.dtype, workers, [&](int64_t rows) {
    return Extent{rows, op.y.columns};
  });
  const auto product_of = [&](const ExpertTask& task) {
    const Range rows = {task.rows.first + task.down.first, task.down.count};
    const int64_t height = op.weight.rows / op.rows.experts(), top = task.expert * height;
    const Range outputs = {top + task.across.first, task.across.count};
    const Tensor y =
        op.y.slice_rows(rows.first - op.rows.window.first, rows.count).slice_columns(task.across);
    return Product{.a = grouped.rows_of_operand(op.x, op.gathers, rows),
                   .b = op.backward ? op.weight.slice_rows(top, height).slice_columns(task.across)
                                    : op.weight.slice_rows(outputs.first, outputs.count),
                   .b_transposed = !op.backward,
                   .bias = op.bias.empty() ? op.bias : op.bias.slice_columns(outputs),
                   .addend = op.accumulate ? y : Tensor{},
                   .c = y,
                   .scale = op.scale,
                   .quantized_b = op.backward ? QuantizedBlock{op.quantized, top, task.across.first}
                                              : QuantizedBlock{op.quantized, outputs.first, 0}};
  };
  grouped.run(product_of, [](const ExpertTask&) {});
}

void run(const ops::GroupedLinearBackwardWeights& op, const Workers& workers) {
  const GroupedProduct grouped(op.rows, DType::f32, workers, [&](int64_t rows) {
    return Extent{rows == 0 && op.accumulate ? 0 : op.dy.columns, op.x.columns};
  });
  const auto product_of = [&](const ExpertTask& task) {
    const int64_t top = task.expert * op.dy.columns + task.down.first;
    const Tensor dweight = op.dweight.slice_rows(top, task.down.count).slice_columns(task.across);
    const Range rows = task.rows.empty() ? Range{op.rows.window.first, 0} : task.rows;
    return Product{.a = grouped.rows_of_operand(op.dy.slice_columns(task.down), op.gathers_dy, rows),
                   .a_transposed = true,
                   .b = grouped.rows_of_operand(op.x.slice_columns(task.across), op.gathers_x, rows),
                   .addend = op.accumulate ? dweight : Tensor{},
                   .c = dweight};
  };
  grouped.run(product_of, [&](const ExpertTask& task) {
    if (!op.dbias.empty() && task.across.first == 0) sum_bias_gradient(op, task);
  });
}

int64_t scratch_bytes(const ops::GroupedLinear& op, int threads) {
  return GroupedProduct::scratch_bytes(op.rows, op.y.dtype, threads);
}

int64_t scratch_bytes(const ops::GroupedLinearBackwardWeights& op, int threads) {
  return GroupedProduct::scratch_bytes(op.rows, DType::f32, threads);
}

}  // namespace strata::cpu
