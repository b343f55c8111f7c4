#pragma once

// Stands in for cuDNN on the emulated GPU. It computes in double precision, from the layouts that a graph
// describes, and has the limits that cuDNN's front end states.

#include <map>
#include <memory>

#include "core/cuda/attention/cudnn_graph.h"

namespace strata::cuda::cudnn {

class StandIn final : public Library {
 public:
  StandIn(int architecture, int version) : architecture_(architecture), version_(version) {}

  int version() const override { return version_; }
  int architecture() const override { return architecture_; }
  std::unique_ptr<Graph> plan(const GraphShape& shape) override;

  bool fails_to_compile = false;
  int compilations = 0;
  std::map<Layout, int> launches;

 private:
  int architecture_, version_;
};

}  // namespace strata::cuda::cudnn
