#pragma once

#include <memory>
#include <utility>

#include "core/communicator.h"
#include "core/cpu/cpu_stream.h"
#include "core/cpu/host_collectives.h"

namespace strata::cpu {

// A collective runs on the thread of its stream, so one on the compute stream involves no other thread.
class CpuCommunicator final : public Communicator {
 public:
  CpuCommunicator(Device& device, std::unique_ptr<RankGroup> ranks)
      : Communicator(device, std::move(ranks)), collectives_(group()) {}

 private:
  void launch(const Collective& collective, Stream& stream) override {
    dynamic_cast<CpuStream&>(stream).call([this, collective] { collectives_.run(collective); });
  }

  HostCollectives collectives_;
};

}  // namespace strata::cpu
