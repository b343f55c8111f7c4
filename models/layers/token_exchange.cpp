#include "models/layers/token_exchange.h"

#include "core/communicator.h"

namespace strata::models {

Tensor TokenExchange::chunk_of(const UnitContext& context, int chunk, const Activation& room,
                               ConstTensor own) const {
  const int64_t rows = replicas_ * own_tokens(context);
  return Tensor::matrix(context[room].data, own.dtype, chunks_ * rows, own.columns)
      .slice_rows(chunk * rows, rows);
}

void TokenExchange::send(const UnitContext& context, int chunk, ConstTensor own,
                         const Activation& room) const {
  const int64_t count = own_tokens(context);
  const Range rows = strata::overlap({chunk * count, count}, {0, own.rows});
  const Tensor all = chunk_of(context, chunk, room, own), slot = all.slice_rows(replica_ * count, count);
  const ConstTensor part = own.slice_rows(rows.first, rows.count);
  const bool is_direct = rows.count == count && part.contiguous();
  if (!is_direct && !rows.empty())
    context.launch(ops::Convert{.x = part, .y = slot.slice_rows(0, rows.count)});
  if (context.side != nullptr) context.side->collective_starts();
  context.expert_group->all_gather(is_direct ? part : slot, all, *context.stream);
}

void TokenExchange::sum_back(const UnitContext& context, int chunk, const Activation& room,
                             Tensor own) const {
  const int64_t count = own_tokens(context);
  const Range rows = strata::overlap({chunk * count, count}, {0, own.rows});
  const Tensor all = chunk_of(context, chunk, room, own), slot = all.slice_rows(replica_ * count, count);
  const Tensor part = own.slice_rows(rows.first, rows.count);
  const bool is_direct = rows.count == count && part.contiguous();
  if (context.side != nullptr) context.side->collective_starts();
  context.expert_group->reduce_scatter(all, is_direct ? part : slot, *context.stream);
  if (!is_direct && !rows.empty())
    context.launch(ops::Convert{.x = slot.slice_rows(0, rows.count), .y = part});
}

void TokenExchange::for_each_chunk(const UnitContext& context, const std::function<void(int)>& before,
                                   const std::function<void(int, Stream&)>& work,
                                   const std::function<void(int)>& after) const {
  if (replicas_ == 1) return work(0, *context.stream);
  if (before) before(0);
  for (int chunk = 0; chunk < chunks_; ++chunk) {
    const bool brings = before && chunk + 1 < chunks_, returns = after && chunk > 0;
    if (!brings && !returns) {
      work(chunk, *context.stream);
      continue;
    }
    context.side->mark_next(1);
    if (brings) before(chunk + 1);
    if (returns) after(chunk - 1);
    context.side->follow(0);
    work(chunk, context.side->stream());
    context.side->join();
  }
  if (after) after(chunks_ - 1);
}

}  // namespace strata::models
