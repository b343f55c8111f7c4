#include "core/cuda/attention/batches.h"

#include <algorithm>
#include <bit>

namespace strata::cuda {
namespace {

constexpr int64_t kShortestGraph = 128;

int64_t power_of_two(int64_t value, int64_t least) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max(value, least))));
}

Batch uneven_batch(const int32_t* offsets, int64_t first, int64_t end, int64_t longest,
                   cudnn::Layout layout) {
  const bool packed = layout == cudnn::Layout::packed;
  return {.first_document = first,
          .documents = end - first,
          .layout = layout,
          .graph_batch = power_of_two(end - first, packed ? 32 : 1),  // an empty packed document costs little
          .graph_length = power_of_two(longest, kShortestGraph),
          .graph_tokens = packed ? token_slots(offsets[end]) : 0};
}

}  // namespace

int64_t token_slots(int64_t tokens) {
  return power_of_two(tokens, 1024);
}

std::vector<Batch> cut_batches(const ops::Documents& documents, cudnn::Layout uneven) {
  const int32_t* offsets = documents.host_offsets;
  const int64_t count = documents.count();
  const int64_t tokens = offsets[count];
  if (tokens == count * documents.max_length && documents.max_length % kShortestGraph == 0) {
    return {{0, count, cudnn::Layout::dense, count, documents.max_length, 0}};
  }

  std::vector<Batch> batches;
  for (int64_t first = 0; first < count; first += batches.back().documents) {
    batches.emplace_back();
    int64_t longest = 0;
    for (int64_t end = first + 1; end <= std::min(count, first + kMostDocumentsPerBatch); ++end) {
      longest = std::max<int64_t>(longest, offsets[end] - offsets[end - 1]);
      const Batch longer = uneven_batch(offsets, first, end, longest, uneven);
      if (uneven == cudnn::Layout::padded && longer.graph_batch * longer.graph_length > token_slots(tokens))
        break;
      batches.back() = longer;
    }
  }
  return batches;
}

}  // namespace strata::cuda
