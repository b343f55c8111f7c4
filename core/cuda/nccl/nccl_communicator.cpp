#include "core/cuda/nccl/nccl_communicator.h"

#include <cstring>
#include <utility>

#include "core/cuda/cuda_stream.h"
#include "core/cuda/nccl/connection.h"
#include "core/cuda/nccl/watchdog.h"

namespace strata::cuda {
namespace {

ncclDataType_t type_of(DType dtype) {
  constexpr ncclDataType_t kTypes[] = {ncclFloat32, ncclBfloat16, ncclFloat16, ncclInt32, ncclFloat64};
  return kTypes[static_cast<int>(dtype)];
}

bool equal_shares(const std::vector<int64_t>& offsets) {
  for (size_t rank = 1; rank < offsets.size(); ++rank) {
    if (offsets[rank] - offsets[rank - 1] != offsets[1]) return false;
  }
  return true;
}

// Turns a collective into the calls of one NCCL group. NCCL has no uneven all-gather or reduce-scatter, so
// those become a broadcast from each rank, or a reduction to each.
class Translation {
 public:
  Translation(const NcclLibrary& nccl, ncclComm_t comm, int rank, cudaStream_t stream)
      : nccl_(nccl), comm_(comm), rank_(rank), stream_(stream) {}

  // Returns the first error.
  ncclResult_t of(const Collective& c) {
    const ncclDataType_t type = type_of(c.input.dtype);
    switch (c.kind) {
      case Collective::Kind::all_reduce:
        keep(nccl_.all_reduce(c.input.data, c.output.data, c.input.columns, type,
                              c.reduction == Reduction::sum ? ncclSum : ncclMax, comm_, stream_));
        break;
      case Collective::Kind::all_gather:
        all_gather(c.input, c.output, c.offsets);
        break;
      case Collective::Kind::reduce_scatter:
        reduce_scatter(c.input, c.output, c.offsets);
        break;
      case Collective::Kind::exchange:
        exchange(c.sends, c.receives);
        break;
    }
    return result_;
  }

 private:
  void keep(ncclResult_t result) {
    if (result_ == ncclSuccess && result != ncclInProgress) result_ = result;
  }

  void all_gather(ConstTensor shard, Tensor full, const std::vector<int64_t>& offsets) {
    const ncclDataType_t type = type_of(full.dtype);
    if (equal_shares(offsets))
      return keep(nccl_.all_gather(shard.data, full.data, shard.columns, type, comm_, stream_));
    for (int root = 0; root + 1 < std::ssize(offsets); ++root) {
      const Tensor part = full.slice_columns(offsets[root], offsets[root + 1] - offsets[root]);
      if (part.empty()) continue;
      keep(nccl_.broadcast(root == rank_ ? shard.data : part.data, part.data, part.columns, type, root, comm_,
                           stream_));
    }
  }

  void reduce_scatter(ConstTensor full, Tensor shard, const std::vector<int64_t>& offsets) {
    const ncclDataType_t type = type_of(full.dtype);
    if (equal_shares(offsets)) {
      return keep(nccl_.reduce_scatter(full.data, shard.data, shard.columns, type, ncclSum, comm_, stream_));
    }
    for (int root = 0; root + 1 < std::ssize(offsets); ++root) {
      const ConstTensor part = full.slice_columns(offsets[root], offsets[root + 1] - offsets[root]);
      if (part.empty()) continue;
      keep(nccl_.reduce(part.data, root == rank_ ? shard.data : nullptr, part.columns, type, ncclSum, root,
                        comm_, stream_));
    }
  }

  void exchange(const std::vector<Send>& sends, const std::vector<Receive>& receives) {
    for (const Send& send : sends) {
      keep(
          nccl_.send(send.from.data, send.from.columns, type_of(send.from.dtype), send.peer, comm_, stream_));
    }
    for (const Receive& receive : receives) {
      keep(nccl_.receive(receive.to.data, receive.to.columns, type_of(receive.to.dtype), receive.peer, comm_,
                         stream_));
    }
  }

  const NcclLibrary& nccl_;
  ncclComm_t comm_;
  int rank_;
  cudaStream_t stream_;
  ncclResult_t result_ = ncclSuccess;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Device& device, const Gpu& gpu, Failure& failure, std::unique_ptr<RankGroup> ranks,
                   NcclMode mode)
      : Communicator(std::move(ranks)),
        gpu_(gpu),
        connection_(gpu, group(), failure, mode),
        watchdog_(gpu, connection_, failure, group().timeout_seconds()) {
    count_ranks(device);
  }

 private:
  void launch(const Collective& collective, Stream& stream) override {
    make_current(gpu_);
    std::string what = describe(collective);
    connection_.issue(what, [&](const NcclLibrary& nccl, ncclComm_t comm) {
      return Translation(nccl, comm, rank(), static_cast<CudaStream&>(stream).handle()).of(collective);
    });
    watchdog_.watch(std::move(what), stream);
  }

  std::string describe(const Collective& collective) const {
    if (collective.kind != Collective::Kind::exchange) return collective.describe();
    std::vector<int> peers;
    peers.reserve(collective.sends.size() + collective.receives.size());
    for (const Send& send : collective.sends) peers.push_back(group().job_ranks()[send.peer]);
    for (const Receive& receive : collective.receives) peers.push_back(group().job_ranks()[receive.peer]);
    return "an exchange with " + format_ranks(std::move(peers));
  }

  // A transport that hangs or garbles should do so now, and not after the model has been loaded.
  void count_ranks(Device& device) {
    const auto on_host = device.allocate(Tier::host, sizeof(int32_t));
    const auto on_device = device.allocate(Tier::device, sizeof(int32_t));
    const auto stream = device.create_stream(StreamKind::communication);
    std::byte* host = on_host->bytes().data();
    const Tensor counter = Tensor::vector(on_device->bytes().data(), DType::i32, 1);
    int32_t count = 1;
    std::memcpy(host, &count, sizeof count);
    stream->copy(host, counter.data, sizeof count);
    all_reduce(counter, Reduction::sum, *stream);
    stream->copy(counter.data, host, sizeof count);
    stream->synchronize();
    std::memcpy(&count, host, sizeof count);
    if (count != size()) {
      throw Error("NCCL counted {} GPUs among {}. {}", count, format_ranks(group().job_ranks()),
                  kTransportAdvice);
    }
  }

  Gpu gpu_;
  Connection connection_;
  Watchdog watchdog_;  // after the connection, so that it stops first
};

}  // namespace

std::unique_ptr<Communicator> connect_with_nccl(Device& device, const Gpu& gpu, Failure& failure,
                                                std::unique_ptr<RankGroup> group, NcclMode mode) {
  make_current(gpu);
  return std::make_unique<NcclCommunicator>(device, gpu, failure, std::move(group), mode);
}

}  // namespace strata::cuda
