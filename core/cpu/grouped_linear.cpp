// The experts' products. Each task is a rectangle of one expert's result, which one thread multiplies alone.
// An element's terms are added in an order that depends only on their number, so any cut gives the same bits.

#include <algorithm>
#include <cstring>
#include <span>

#include "core/cpu/expert_rows.h"
#include "core/cpu/kernels.h"
#include "core/cpu/product.h"
#include "core/cpu/product_schedule.h"

namespace strata::cpu {
namespace {

constexpr Extent kGroupedTile = {kStripRows, 96};  // whole tiles with every instruction set
constexpr Extent kLargestGroupedTask = {768, 768};
constexpr int64_t kMostGatheredRows = kLargestGroupedTask.rows;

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

// The scratch holds each expert's cut, and then for each thread a product's memory and the gathered rows.
struct GroupedScratch {
  GroupedScratch(const ops::ExpertRows& rows, DType result, DType gathered, int64_t gathered_columns)
      : cuts_bytes(round_up(rows.experts() * int64_t{sizeof(ExpertCut)}, kCacheLineBytes)),
        product_bytes(round_up(product_scratch_bytes(result, 1), kCacheLineBytes)),
        thread_bytes(product_bytes + std::min(rows.window.count, kMostGatheredRows) *
                                         gathered_row_bytes(gathered, gathered_columns)) {}

  // An odd number of cache lines, which keeps a column in different cache sets.
  static int64_t gathered_row_bytes(DType dtype, int64_t columns) {
    return columns == 0 ? 0 : (divide_up(columns * size_of(dtype), kCacheLineBytes) | 1) * kCacheLineBytes;
  }

  int64_t bytes(int threads) const { return cuts_bytes + threads * thread_bytes; }

  int64_t cuts_bytes, product_bytes, thread_bytes;
};

GroupedScratch scratch_of(const ops::GroupedLinear& op) {
  return {op.rows, op.y.dtype, op.x.dtype, op.gathers ? op.x.columns : 0};
}

GroupedScratch scratch_of(const ops::GroupedLinearBackwardWeights& op) {
  const int64_t columns = op.gathers_dy ? op.dy.columns : op.gathers_x ? op.x.columns : 0;
  return {op.rows, DType::f32, op.x.dtype, std::min(columns, kLargestGroupedTask.columns)};
}

// What a thread has for a task.
struct ExpertWorker {
  Workers alone;
  std::byte* gathered;

  // Some rows of an operand. If it has the tokens' rows instead, they are copied.
  ConstTensor rows_of(const ConstTensor& matrix, bool gathers, const ops::ExpertRows& all, Range rows) const {
    if (!gathers) return matrix.slice_rows(rows.first - all.window.first, rows.count);
    const int64_t element_bytes = size_of(matrix.dtype);
    const int64_t row_bytes = GroupedScratch::gathered_row_bytes(matrix.dtype, matrix.columns);
    for (int64_t i = 0; i < rows.count; ++i) {
      std::memcpy(gathered + i * row_bytes, matrix.slice_rows(token_of(all, rows.first + i), 1).data,
                  matrix.columns * element_bytes);
    }
    return {gathered, matrix.dtype, rows.count, matrix.columns, row_bytes / element_bytes};
  }
};

// Cuts the result of each expert, whose extent is result_of(its rows), and calls body(task, worker) for each
// part. The busiest experts go first, so that the threads end together.
template <typename ResultOf, typename Body>
void for_each_expert_task(const ops::ExpertRows& rows, const GroupedScratch& scratch, const Workers& workers,
                          const ResultOf& result_of, const Body& body) {
  const std::span cuts(workers.scratch<ExpertCut>(), rows.experts());
  for (int64_t e = 0; e < rows.experts(); ++e) cuts[e] = {e, rows_of(rows, {e, 1})};
  std::ranges::sort(cuts, std::greater(), [](const ExpertCut& cut) { return cut.rows.count; });

  const int64_t threads = workers.threads(), all = std::max<int64_t>(all_rows(rows).count, 1);
  int64_t tasks = 0;
  for (ExpertCut& cut : cuts) {
    cut.result = result_of(cut.rows.count);
    if (cut.result.rows > 0) {
      // No task is much more than half of a thread's share.
      const int64_t parts = std::clamp<int64_t>(divide_up(2 * threads * cut.rows.count, all), 1, threads);
      cut.size = choose_task_size(cut.result, kGroupedTile, kLargestGroupedTask, parts);
      tasks += divide_up(cut.result.rows, cut.size.rows) * divide_up(cut.result.columns, cut.size.columns);
    }
    cut.end_task = tasks;
  }

  workers.for_each_task(tasks, [&](int64_t task, int thread) {
    const ExpertCut& cut = *std::ranges::upper_bound(cuts, task, {}, &ExpertCut::end_task);
    const auto [height, width] = cut.size;
    const int64_t across = divide_up(cut.result.columns, width);
    const int64_t index = task - cut.end_task + divide_up(cut.result.rows, height) * across;
    std::byte* memory = workers.scratch<std::byte>() + scratch.bytes(thread);
    body(ExpertTask{cut.expert, cut.rows, overlap({index / across * height, height}, {0, cut.result.rows}),
                    overlap({index % across * width, width}, {0, cut.result.columns})},
         ExpertWorker{workers.alone({memory, static_cast<size_t>(scratch.product_bytes)}),
                      memory + scratch.product_bytes});
  });
}

void multiply_rows(const ops::GroupedLinear& op, const ExpertTask& task, const ExpertWorker& worker) {
  const Range rows = {task.rows.first + task.down.first, task.down.count};
  const int64_t height = op.weight.rows / op.rows.experts();
  const ConstTensor weight = op.weight.slice_rows(task.expert * height, height);
  const Tensor y = op.y.slice_rows(rows.first - op.rows.window.first, rows.count).slice_columns(task.across);
  multiply(
      {.a = worker.rows_of(op.x, op.gathers, op.rows, rows),
       .b = op.backward ? weight.slice_columns(task.across) : weight.slice_rows(task.across.first, y.columns),
       .b_transposed = !op.backward,
       .bias = op.bias.empty() ? op.bias
                               : op.bias.slice_columns(task.expert * height + task.across.first, y.columns),
       .addend = op.accumulate ? y : Tensor{},
       .c = y,
       .scale = op.scale},
      worker.alone);
}

// sums += the column sums of dy, whose rows are `rows`, each times its route's weight.
void add_weighted_rows(const ops::GroupedLinearBackwardWeights& op, const ConstTensor& dy, Range rows,
                       float* sums) {
  float values[kLargestGroupedTask.rows];
  for (int64_t i = 0; i < rows.count; ++i) {
    const float weight = route_element(op.weights, op.rows, rows.first + i);
    decode_floats(dy.slice_rows(i, 1).data, dy.dtype, dy.columns, values);
#pragma omp simd
    for (int64_t column = 0; column < dy.columns; ++column) sums[column] += weight * values[column];
  }
}

void sum_over_rows(const ops::GroupedLinearBackwardWeights& op, const ExpertTask& task,
                   const ExpertWorker& worker) {
  const int64_t top = task.expert * op.dy.columns + task.down.first;
  const Tensor dweight = op.dweight.slice_rows(top, task.down.count).slice_columns(task.across);
  const bool has_bias = !op.dbias.empty() && task.across.first == 0;
  if (has_bias && !op.accumulate) std::fill_n(op.dbias.as<float>() + top, task.down.count, 0.0F);

  const int64_t rounds = std::max<int64_t>(divide_up(task.rows.count, kMostGatheredRows), 1);
  for (int64_t round = 0; round < rounds; ++round) {
    const Range rows = part_of(task.rows.count, rounds, round).from(-task.rows.first);
    const ConstTensor dy = worker.rows_of(op.dy.slice_columns(task.down), op.gathers_dy, op.rows, rows);
    multiply({.a = dy,
              .a_transposed = true,
              .b = worker.rows_of(op.x.slice_columns(task.across), op.gathers_x, op.rows, rows),
              .addend = op.accumulate || round > 0 ? dweight : Tensor{},
              .c = dweight},
             worker.alone);
    if (!has_bias) continue;
    const Tensor dbias = op.dbias.slice_columns(top, task.down.count);
    op.weights.empty() ? sum_columns(dy, dbias, true, worker.alone)
                       : add_weighted_rows(op, dy, rows, dbias.as<float>());
  }
}

}  // namespace

void run(const ops::GroupedLinear& op, const Workers& workers) {
  for_each_expert_task(
      op.rows, scratch_of(op), workers,
      [&](int64_t rows) {
        return Extent{rows, op.y.columns};
      },
      [&](const ExpertTask& task, const ExpertWorker& worker) { multiply_rows(op, task, worker); });
}

void run(const ops::GroupedLinearBackwardWeights& op, const Workers& workers) {
  for_each_expert_task(
      op.rows, scratch_of(op), workers,
      [&](int64_t rows) {
        return Extent{rows == 0 && op.accumulate ? 0 : op.dy.columns, op.x.columns};
      },
      [&](const ExpertTask& task, const ExpertWorker& worker) { sum_over_rows(op, task, worker); });
}

int64_t scratch_bytes(const ops::GroupedLinear& op, int threads) {
  return scratch_of(op).bytes(threads);
}

int64_t scratch_bytes(const ops::GroupedLinearBackwardWeights& op, int threads) {
  return scratch_of(op).bytes(threads);
}

}  // namespace strata::cpu
