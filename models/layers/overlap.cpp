#include "models/layers/overlap.h"

#include <algorithm>
#include <variant>
#include <vector>

#include "models/layers/tensor_parallel.h"

namespace strata::models::overlap {
namespace {

constexpr int64_t kLeastHeldTokens = 512;
constexpr int64_t kColumnPieces = 4;
constexpr int64_t kColumnMultiple = 16;  // keeps each piece aligned
constexpr int64_t kRowMultiple = 256;    // a whole tile of a GPU's product

// Keeps the kernels that it is given, and runs none.
struct HoldingStream final : Stream {
  void launch(const Op& op) override { held.push_back(op); }
  void set_scratch(std::span<std::byte> /*scratch*/) override { refuse(); }
  void copy(const std::byte* /*from*/, std::byte* /*to*/, int64_t /*bytes*/) override { refuse(); }
  void record(Event& /*event*/) override { refuse(); }
  void wait(const Event& /*event*/) override { refuse(); }
  void synchronize() override { refuse(); }

  static void refuse() { fail_check("backward_weights only launches kernels", __FILE__, __LINE__); }

  std::vector<Op> held;
};

void raise_rows(Stream& stream, TwoProducts body, Range rows, ConstTensor x) {
  if (rows.empty()) return;
  body.up.x = x;
  body.up.y = body.up.y.slice_rows(rows.first, rows.count);
  body.activation.x = body.up.y;
  body.activation.y = body.activation.y.slice_rows(rows.first, rows.count);
  stream.launch_pair(body.up, body.activation);
}

// Of a product among the kernels of backward_weights. Empty for any other.
Tensor gradient_of(const Op& op) {
  if (const auto* fp8 = std::get_if<ops::Fp8Product>(&op)) return fp8->y;
  const auto* product = std::get_if<ops::LinearBackwardWeights>(&op);
  return product != nullptr ? product->dweight : Tensor();
}

Op rows_of(Op op, int64_t first, int64_t count) {
  if (auto* fp8 = std::get_if<ops::Fp8Product>(&op)) {
    fp8->a = fp8->a.slice_rows(first, count);
    fp8->y = fp8->y.slice_rows(first, count);
    if (!fp8->addend.empty()) fp8->addend = fp8->y;
    return op;
  }
  auto& product = std::get<ops::LinearBackwardWeights>(op);
  product.dy = product.dy.slice_columns(first, count);
  product.dweight = product.dweight.slice_rows(first, count);
  return op;
}

// How many rows of the gradient go into a piece that has room for so many elements. A cut leaves no sliver,
// and spares a bias, whose sum over the tokens may depend on its width.
int64_t rows_that_fit(const Op& op, int64_t room, int64_t sliver) {
  const Tensor dweight = gradient_of(op);
  const auto* product = std::get_if<ops::LinearBackwardWeights>(&op);
  const int64_t rows = room / dweight.columns / kRowMultiple * kRowMultiple;
  const int64_t shorter = std::min(rows, dweight.rows - rows);
  if ((product == nullptr || product->dbias.empty()) && shorter * dweight.columns > sliver) return rows;
  return 2 * room >= dweight.elements() ? dweight.rows : 0;
}

}  // namespace

bool cuts_forward(const UnitContext& context) {
  return context.side != nullptr && context.share.degree > 1 && context.share.splits_sequence &&
         context.share.held_tokens(context.batch.tokens()) >= kLeastHeldTokens;
}

void gather_and_raise(const UnitContext& context, ConstTensor held, Tensor whole, const TwoProducts& body) {
  const Range own = context.share.of(whole.rows);
  context.side->mark_next(1);
  tensor_parallel::gather(context, held, whole);
  context.side->follow(0);
  raise_rows(context.side->stream(), body, own, held);
  context.side->join();
  for (const Range rows : {Range{0, own.first}, Range{own.end(), whole.rows - own.end()}})
    raise_rows(*context.stream, body, rows, whole.slice_rows(rows.first, rows.count));
}

void multiply_and_sum(const UnitContext& context, const ops::Linear& product, Tensor held) {
  const int64_t width = held.columns, step = round_up(divide_up(width, kColumnPieces), kColumnMultiple);
  // A collective takes contiguous memory, so the pieces lie one after another.
  const auto piece_at = [&](int64_t first) {
    const Tensor& room = product.y;
    const int64_t count = std::min(step, width - first);
    return ops::Linear{.x = product.x,
                       .weight = product.weight.slice_rows(first, count),
                       .bias = product.bias.empty() ? product.bias : product.bias.slice_columns(first, count),
                       .y = Tensor::matrix(room.data + first * room.rows * size_of(room.dtype), room.dtype,
                                           room.rows, count)};
  };
  context.launch(piece_at(0));
  for (int64_t first = 0; first < width; first += step) {
    const Tensor partial = piece_at(first).y, own = tensor_parallel::own_rows(context, partial);
    context.side->mark_next(1);
    tensor_parallel::sum(context, partial, own);
    if (first + step < width) {
      context.side->follow(0);
      context.side->stream().launch(piece_at(first + step));
      context.side->join();
    }
    context.launch(ops::Convert{.x = own, .y = held.slice_columns(first, own.columns)});
  }
}

void spread_over_marks(const UnitContext& context,
                       const std::function<void(const UnitContext&)>& weight_gradients) {
  HoldingStream kernels;
  UnitContext holding = context;
  holding.stream = &kernels;
  weight_gradients(holding);

  // All products have the same tokens, so a gradient's elements measure its work.
  int64_t all = 0, done = 0;
  for (const Op& op : kernels.held) all += gradient_of(op).elements();
  constexpr int kPieces = SideStream::kMostMarks;
  int piece = 0;
  context.side->follow(piece);
  for (Op& op : kernels.held) {
    for (; !gradient_of(op).empty() && piece + 1 < kPieces; context.side->follow(++piece)) {
      const Tensor dweight = gradient_of(op);
      const int64_t rows = rows_that_fit(op, all * (piece + 1) / kPieces - done, all / kPieces / 4);
      if (rows == dweight.rows) break;
      if (rows == 0) continue;
      context.launch(rows_of(op, 0, rows));
      done += rows * dweight.columns;
      op = rows_of(op, rows, dweight.rows - rows);
    }
    context.launch(op);
    done += gradient_of(op).elements();
  }
}

}  // namespace strata::models::overlap
