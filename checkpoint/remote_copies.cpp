#include "checkpoint/remote_copies.h"

#include "checkpoint/together.h"

namespace strata::checkpoint {
namespace {

constexpr std::string_view kPurpose = "fetching a checkpoint from another host";

}  // namespace

void RemoteCopies::fetch(std::span<BlockRequest> requests) {
  for (size_t attempt = 0;; ++attempt) {
    std::vector<Ask> asks;
    std::vector<BlockRequest*> open;
    for (BlockRequest& request : requests) {
      if (request.is_filled) continue;
      const std::vector<int> holders = holders_(request.id.file);
      if (attempt >= holders.size()) continue;
      asks.push_back({request.id, holders[(ranks_.rank() + attempt) % holders.size()]});
      open.push_back(&request);
    }
    if (asks.empty()) return;
    run_round(asks, open);
    for (size_t i = 0; i < open.size(); ++i) {
      if (open[i]->verify() || !open[i]->fault.empty()) continue;
      open[i]->fault = fmt::format("{}, on the host of rank {}: the file is damaged or cannot be read.",
                                   manifest_.files[asks[i].id.file].name, asks[i].server);
    }
  }
}

void RemoteCopies::finish() {
  while (run_round({}, {})) {
  }
}

// All go through the askers in one order, so none waits for ever, and a server holds one batch at a time.
bool RemoteCopies::run_round(const std::vector<Ask>& asks, const std::vector<BlockRequest*>& requests) {
  const std::vector<std::string> all = ranks_.all_gather(pack(asks));
  bool any = false;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (all[rank].empty()) continue;
    any = true;
    if (rank != ranks_.rank()) {
      serve(rank, unpack<Ask>(all[rank]));
      continue;
    }
    std::vector<Receive> receives;
    receives.reserve(asks.size());
    for (size_t i = 0; i < asks.size(); ++i)
      receives.push_back({as_message(requests[i]->memory), static_cast<int>(asks[i].server)});
    ranks_.transfer({}, receives, kPurpose);
  }
  return any;
}

// What cannot be read is sent all the same, and fails the asker's check.
void RemoteCopies::serve(int rank, const std::vector<Ask>& asks) {
  std::vector<BlockRequest> requests;
  std::vector<Send> sends;
  int64_t used = 0;
  for (const auto& [id, server] : asks) {
    if (server != ranks_.rank()) continue;
    const int64_t bytes = id.block.bytes;
    requests.push_back({id, buffer_.bytes().subspan(used, bytes)});
    sends.push_back({as_message(requests.back().memory), rank});
    used += whole_blocks(bytes);
  }
  if (requests.empty()) return;
  own_.fill(requests);
  ranks_.transfer(sends, {}, kPurpose);
}

}  // namespace strata::checkpoint
