#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "core/cuda/attention/cudnn_graph.h"
#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda::cudnn {

// An op of either direction, whose operands are aligned.
struct Problem {
  explicit Problem(const ops::Attention& op);
  explicit Problem(const ops::AttentionBackward& op);

  int64_t tokens() const { return operands[kQ].rows; }

  bool backward = false;
  ops::AttentionShape shape;
  ops::Documents documents;
  std::array<ConstTensor, kOperands> operands;
};

// Attention on cuDNN. A graph has fixed sizes and takes a second or two to compile, so each problem gets at
// most two, before the first step: one for a full micro-batch of whole sequences, and one for packed
// documents. What fits neither is left to the caller. Any thread may call.
class Attention {
 public:
  explicit Attention(std::shared_ptr<Library> library);

  // "cuDNN 9.19.0"
  std::string name() const;

  // Why cuDNN does not take this shape in this layout; empty if it does.
  std::string refusal(const ops::AttentionShape& shape, Layout layout);

  int64_t scratch_bytes(const Problem& problem);

  // Compiles the graphs for this problem, and for the same on fewer tokens. Returns why one that `refusal`
  // promised cannot be had, or nothing.
  std::string prepare(const Problem& problem);

  // False, with nothing queued, if no prepared graph takes it.
  bool launch(const Problem& problem, const LaunchContext& context);

 private:
  struct Prepared {
    int64_t tokens = 0;
    std::map<GraphShape, std::unique_ptr<Graph>> graphs;  // null if it failed
    std::string failure;
  };

  std::string probe(const ops::AttentionShape& shape, Layout layout);

  std::shared_ptr<Library> library_;
  std::recursive_mutex mutex_;
  std::map<GraphShape, std::string> refusals_;
  std::map<GraphShape, Prepared> prepared_;  // by the shape of a single document
};

}  // namespace strata::cuda::cudnn
