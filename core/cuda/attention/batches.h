#pragma once

// How a micro-batch's documents are dealt to cuDNN's graphs, whose shapes are fixed. Plain host arithmetic.

#include <cstdint>
#include <vector>

#include "core/cuda/attention/cudnn_graph.h"
#include "core/ops.h"

namespace strata::cuda {

// Consecutive documents that one launch takes.
struct Batch {
  int64_t first_document = 0;
  int64_t documents = 0;

  // As in GraphShape. Unless dense they are rounded up to powers of two, so that few graphs are compiled.
  cudnn::Layout layout = cudnn::Layout::dense;
  int64_t graph_batch = 0;
  int64_t graph_length = 0;
  int64_t graph_tokens = 0;
};

constexpr int64_t kMostDocumentsPerBatch = 512;

// For a micro-batch of up to `tokens`, no batch has room for more tokens than this, its padding included.
int64_t token_slots(int64_t tokens);

// `uneven` is the layout, padded or packed, for documents that are not all as long as the job allows.
std::vector<Batch> cut_batches(const ops::Documents& documents, cudnn::Layout uneven);

}  // namespace strata::cuda
