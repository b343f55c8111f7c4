#pragma once

#include <map>
#include <memory>

#include "checkpoint/share.h"
#include "engine/run/memory.h"
#include "planner/compiled_plan.h"

namespace strata::engine {

// Does a rank's snapshot actions, on one thread at a time. What the host can reach is written from where it
// lies. The rest passes through the buffers that load and export state, which are idle while programs run.
class Snapshots {
 public:
  // Keeps references to the last two.
  Snapshots(Device& device, const Model& model, const planner::CompiledPlan& plan, const Memory& memory);

  const checkpoint::Share& share() const { return share_; }

  // Of the buffer that a snapshot action binds. Returns once the state may change again.
  void take(BufferId home, checkpoint::ShareWriter& writer);

  // All of them, while no program runs.
  void take_all(checkpoint::ShareWriter& writer);

 private:
  struct Part {
    Range elements;
    int64_t offset = 0;  // in the file
  };

  void add_part(const models::ParameterGroup& group, const Buffer& buffer, std::string_view kind, Part& part);
  void take_from_device(std::span<const std::byte> bytes, int64_t offset, checkpoint::ShareWriter& writer);

  const Program& program_;
  const Memory& memory_;
  std::map<BufferId, Part> parts_;  // by home
  checkpoint::Share share_;
  std::unique_ptr<offload::Store::Channel> channel_;  // if a part is on NVMe
  std::unique_ptr<Stream> stream_;                    // if one is on a device that the host cannot reach
};

}  // namespace strata::engine
