#include "tests/core/communicator/faults.h"

#include <unistd.h>

#include <vector>

#include "core/error.h"

namespace strata {

void plant_fault(std::string_view name, Device& device, RankGroup& ranks, Communicator& communicator,
                 Stream& stream, Tensor memory) {
  const int rank = communicator.rank();
  const auto first = [&](int64_t count) { return memory.slice_columns(0, count); };
  const auto second =
      name == "frozen_in_two" || name == "frozen_blocking" || name == "blocking"
          ? open_communicator(device, ranks.split(0, 0), /*makes_many_calls=*/name.ends_with("blocking"))
          : nullptr;
  std::unique_ptr<RankGroup> unconnected = name == "frozen_at_start" ? ranks.split(0, 0) : nullptr;
  if (unconnected && rank == 2) unconnected->from_first("");  // it takes NCCL's id, and goes no further
  if (name.starts_with("frozen") && rank == 2) {
    while (true) pause();
  }

  if (name == "other_count") {
    communicator.all_reduce(first(rank == 2 ? 9 : 8), Reduction::sum, stream);
  } else if (name == "other_call") {
    if (rank == 2) communicator.all_gather(memory.slice_columns(20, 3), first(9), stream);
    if (rank != 2) communicator.all_reduce(first(9), Reduction::sum, stream);
  } else if (name == "other_message") {
    if (rank == 0) communicator.exchange(std::vector<Send>{{first(8), 1}}, {}, stream);
    if (rank == 1) communicator.exchange({}, std::vector<Receive>{{first(9), 0}}, stream);
  } else if (name == "sends_first") {
    communicator.exchange(std::vector<Send>{{first(1), (rank + 1) % 3}}, {}, stream);
    communicator.exchange({}, std::vector<Receive>{{first(1), (rank + 2) % 3}}, stream);
  } else if (name == "unordered") {
    const auto other = device.create_stream(StreamKind::communication);
    communicator.all_reduce(first(8), Reduction::sum, stream);
    communicator.all_reduce(memory.slice_columns(8, 8), Reduction::sum, *other);
  } else if (name == "frozen_rank") {
    communicator.all_reduce(first(9), Reduction::sum, stream);
  } else if (name == "frozen_in_two") {
    communicator.all_reduce(first(9), Reduction::sum, stream);
    second->all_reduce(first(9), Reduction::sum, stream);
  } else if (name == "frozen_blocking") {
    second->all_reduce(first(9), Reduction::sum, stream);
  } else if (name == "frozen_at_start") {
    open_communicator(device, std::move(unconnected), /*makes_many_calls=*/true);
  } else if (name == "frozen_host") {
    ranks.barrier();
  } else {
    STRATA_CHECK(name == "none" || name == "blocking");
  }
  stream.synchronize();
}

}  // namespace strata
