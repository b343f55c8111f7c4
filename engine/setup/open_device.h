#pragma once

#include <memory>

#include "core/cuda/plugin_loader.h"
#include "core/topology/topology.h"
#include "engine/environment.h"
#include "models/model.h"
#include "parallel/plan.h"
#include "planner/cluster/machines.h"

namespace strata::engine {

// The device that the job names, on each rank, and the cluster that they make. All ranks make the same calls.
class RankDevice {
 public:
  // Binds the calling thread to its GPU's NUMA node, until it is destroyed. Keeps a reference to `ranks`.
  RankDevice(const Job& job, Purpose purpose, const Environment& environment, Ranks& ranks);

  Device& device() const { return *device_; }
  int threads() const { return threads_; }
  planner::Machines& machines() { return *machines_; }

  // A GPU must pass this before its results are trusted, with the attention of the rank's share of the model
  // in it. If a kernel on tensor cores fails, the GPU is opened again with a slower one in its place.
  void self_test(const Job& job, const Model& model, DType dtype, bool fp8_products);

  // Has the device compile what the model's kernels need, so that no rank stalls the others in mid-run.
  void prepare_kernels(const Model& model, const models::BatchShape& shape, bool trains);

 private:
  Ranks& ranks_;
  int threads_ = 1;
  CudaOptions options_;
  std::optional<NumaBinding> binding_;
  std::unique_ptr<Device> own_device_;
  Device* device_;
  std::optional<planner::Machines> machines_;
};

}  // namespace strata::engine
