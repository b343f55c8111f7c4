#include "core/cpu/kernels.h"

#include <optional>

#include "core/error.h"

namespace strata::cpu {
namespace {

void check_indices(const ConstTensor& indices, int64_t limit, std::string_view what,
                   std::optional<int32_t> absent = {}) {
  for (int64_t row = 0; row < indices.rows; ++row) {
    for (const int32_t index : std::span(indices.slice_rows(row, 1).as<int32_t>(), indices.columns)) {
      if ((index < 0 || index >= limit) && index != absent) {
        throw Error("A kernel was given the {} {}, outside the range 0 to {}.", what, index, limit - 1);
      }
    }
  }
}

// Indices come from data, so a wrong one fails the stream before it can reach memory.
void check_indices(const Op& op) {
  if (const auto* rope = std::get_if<ops::Rope>(&op)) {
    check_indices(rope->positions, rope->table.rows, "position");
  } else if (const auto* forward = std::get_if<ops::Embedding>(&op); forward && !forward->held) {
    check_indices(forward->ids, forward->table.rows, "token id");
  } else if (const auto* backward = std::get_if<ops::EmbeddingBackward>(&op); backward && !backward->held) {
    check_indices(backward->ids, backward->dtable.rows, "token id");
  } else if (const auto* loss = std::get_if<ops::CrossEntropy>(&op)) {
    check_indices(loss->targets, loss->classes, "target", kNoTarget);
  } else if (const auto* sort = std::get_if<ops::SortRoutes>(&op)) {
    check_indices(sort->experts, sort->places.columns, "expert", ops::kNoExpert);
    check_indices(sort->places, sort->offsets.columns - 1, "expert's place", ops::kNoExpert);
  } else if (const auto* router = std::get_if<ops::RouteBackward>(&op)) {
    const int64_t tokens = std::min(router->in.real_tokens, router->experts.rows);
    check_indices(router->experts.slice_rows(0, tokens), router->in.logits.columns, "expert");
  }
}

// These ops give the same bits on every back end.
Denormals denormals_in(const Op& op) {
  const bool exact = std::holds_alternative<ops::AdamW>(op) || std::holds_alternative<ops::Convert>(op) ||
                     std::holds_alternative<ops::Sum>(op) || std::holds_alternative<ops::Balance>(op) ||
                     std::holds_alternative<ops::Compress>(op) ||
                     std::holds_alternative<ops::SumCompressed>(op);
  return exact ? Denormals::keep : Denormals::may_flush;
}

template <typename Kind>
int64_t aligned_scratch_bytes(const Kind& op, int threads) {
  if constexpr (requires { scratch_bytes(op, threads); }) {
    return scratch_bytes(op, threads) + kCacheLineBytes;
  } else {
    return 0;
  }
}

}  // namespace

int64_t Kernels::scratch_bytes(const Op& op, int threads) {
  return std::visit([&](const auto& kind) { return aligned_scratch_bytes(kind, threads); }, op);
}

void Kernels::run(const Op& op, std::span<std::byte> scratch) {
  const int64_t needed_bytes = scratch_bytes(op, threads_);
  if (std::ssize(scratch) < needed_bytes) {
    throw Error("The {} kernel needs {} bytes of scratch, and its stream has {}.", name_of(op), needed_bytes,
                scratch.size());
  }
  check_indices(op);
  const Workers workers(threads_, pool_, scratch, denormals_in(op), bf16_products_);
  std::visit([&](const auto& kind) { cpu::run(kind, workers); }, op);
}

}  // namespace strata::cpu
