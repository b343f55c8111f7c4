#include "tests/emulator/nccl/launch.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "core/dtype.h"
#include "core/error.h"
#include "tests/emulator/emulator.h"

namespace strata::emulator::nccl {

struct Round {
  std::vector<MPI_Request> requests;
  std::vector<MPI_Status> statuses;
  std::vector<std::vector<std::byte>> buffers;
};

namespace {

constexpr size_t kDescriptionBytes = 128;

std::byte* data_of(const Access& access) {
  return backing(std::bit_cast<const void*>(access.address));
}

std::vector<std::byte> contents(const Access& access) {
  if (access.empty()) return {};
  return {data_of(access), data_of(access) + access.row_bytes};
}

template <typename T>
T combined(T a, T b, ncclRedOp_t op) {
  return op == ncclSum ? a + b : std::max(a, b);
}

// As NCCL does, this rounds to bf16 at every step.
template <>
uint16_t combined(uint16_t a, uint16_t b, ncclRedOp_t op) {
  return float_to_bf16(combined(bf16_to_float(a), bf16_to_float(b), op));
}

template <typename T>
void combine_as(const std::byte* term, std::byte* total, const Call& call) {
  auto* totals = reinterpret_cast<T*>(total);
  for (size_t i = 0; i < call.count; ++i)
    totals[i] = combined(totals[i], reinterpret_cast<const T*>(term)[i], call.op);
}

void combine(const std::byte* term, std::byte* total, const Call& call) {
  if (call.type == ncclFloat32) return combine_as<float>(term, total, call);
  if (call.type == ncclFloat64) return combine_as<double>(term, total, call);
  if (call.type == ncclInt32) return combine_as<int32_t>(term, total, call);
  if (call.type == ncclBfloat16) return combine_as<uint16_t>(term, total, call);
  throw Error("reductions of type {} are not emulated", static_cast<int>(call.type));
}

}  // namespace

int64_t Call::count_bytes() const {
  constexpr int64_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};  // ncclInt8 to ncclBfloat16
  return static_cast<int64_t>(count) * kSizes[type];
}

Access Call::input(const Clique& clique) const {
  if (function == Function::receive || (function == Function::broadcast && clique.rank != root_or_peer))
    return {};
  return Access::reading(from, count_bytes() * (function == Function::reduce_scatter ? clique.size : 1));
}

Access Call::output(const Clique& clique) const {
  if (function == Function::send || (function == Function::reduce && clique.rank != root_or_peer)) return {};
  return Access::writing(to, count_bytes() * (function == Function::all_gather ? clique.size : 1));
}

std::string Call::describe() const {
  constexpr const char* kNames[] = {"ncclAllReduce", "ncclAllGather", "ncclReduceScatter", "ncclReduce",
                                    "ncclBroadcast", "ncclSend",      "ncclRecv"};
  return fmt::format("{}(count {}, type {}, op {}, {} {})", kNames[static_cast<int>(function)], count,
                     static_cast<int>(type), static_cast<int>(op), collective() ? "root" : "peer",
                     root_or_peer);
}

Launch::Launch(std::shared_ptr<Clique> clique, const std::vector<Call>& calls, std::weak_ptr<Launch> previous)
    : clique_(std::move(clique)), previous_(std::move(previous)), round_(std::make_unique<Round>()) {
  // NCCL drops an empty collective without telling the other ranks.
  for (const Call& call : calls) {
    if (!call.collective()) messages_.push_back(call);
    if (call.collective() && call.count > 0) collectives_.push_back(call);
  }
}

// MPI cannot take back a collective, so the buffers of an unfinished one have to stay for good.
Launch::~Launch() {
  static std::vector<std::unique_ptr<Round>> abandoned;
  const auto open = [](MPI_Request request) { return request != MPI_REQUEST_NULL; };
  if (std::any_of(round_->requests.begin(), round_->requests.end(), open))
    abandoned.push_back(std::move(round_));
}

bool Launch::poll() {
  if (clique_->aborted) return true;
  if (clique_->stuck || !previous_.expired()) return false;
  while (true) {
    int done = 0;
    round_->statuses.resize(round_->requests.size());
    if (MPI_Testall(static_cast<int>(round_->requests.size()), round_->requests.data(), &done,
                    round_->statuses.data()) != MPI_SUCCESS) {
      throw Error("mismatched NCCL calls: a message is longer than rank {} expected", clique_->rank);
    }
    if (done == 0) return false;
    switch (phase_) {
      case Phase::waiting:
        start_messages();
        continue;
      case Phase::comparing:
        finish_comparing();
        start_collective();
        continue;
      case Phase::messages:
        finish_messages();
        break;
      case Phase::collective:
        finish_collective();
        ++current_;
        break;
    }
    if (current_ == collectives_.size()) return true;
    start_comparing();
  }
}

// A send ends only once it is received. Its tag is its type.
void Launch::start_messages() {
  phase_ = Phase::messages;
  for (const Call& call : messages_) {
    const auto bytes = static_cast<int>(call.count_bytes());
    MPI_Request& request = round_->requests.emplace_back();
    if (call.function == Function::send) {
      const auto& buffer = round_->buffers.emplace_back(contents(call.input(*clique_)));
      MPI_Issend(buffer.data(), bytes, MPI_BYTE, call.root_or_peer, call.type, clique_->mpi, &request);
    } else {
      auto& buffer = round_->buffers.emplace_back(bytes);
      MPI_Irecv(buffer.data(), bytes, MPI_BYTE, call.root_or_peer, MPI_ANY_TAG, clique_->mpi, &request);
    }
  }
}

void Launch::finish_messages() {
  for (size_t i = 0; i < messages_.size(); ++i) {
    const Call& call = messages_[i];
    if (call.function == Function::send) continue;
    int bytes = 0;
    MPI_Get_count(&round_->statuses[i], MPI_BYTE, &bytes);
    if (bytes != call.count_bytes() || round_->statuses[i].MPI_TAG != call.type) {
      throw Error("mismatched NCCL calls: rank {} called {}, but was sent {} bytes of type {}", clique_->rank,
                  call.describe(), bytes, round_->statuses[i].MPI_TAG);
    }
    if (bytes > 0) std::memcpy(data_of(call.output(*clique_)), round_->buffers[i].data(), bytes);
  }
}

// Afterwards buffers[1] holds every rank's bytes.
void Launch::gather(std::vector<std::byte> own) {
  const auto bytes = static_cast<int>(own.size());
  *round_ = {};
  round_->buffers.push_back(std::move(own));
  round_->buffers.emplace_back(static_cast<size_t>(bytes) * clique_->size);
  MPI_Iallgather(round_->buffers[0].data(), bytes, MPI_BYTE, round_->buffers[1].data(), bytes, MPI_BYTE,
                 clique_->mpi, &round_->requests.emplace_back());
}

void Launch::start_comparing() {
  phase_ = Phase::comparing;
  const std::string text = fmt::format("{} as call {} of {}", collectives_[current_].describe(), current_ + 1,
                                       collectives_.size());
  std::vector<std::byte> padded(kDescriptionBytes);
  std::memcpy(padded.data(), text.data(), std::min(text.size(), kDescriptionBytes - 1));
  gather(std::move(padded));
}

void Launch::finish_comparing() const {
  const auto text_of = [&](int rank) {
    return std::string_view(reinterpret_cast<const char*>(&round_->buffers[1][rank * kDescriptionBytes]));
  };
  for (int rank = 1; rank < clique_->size; ++rank) {
    if (text_of(rank) == text_of(0)) continue;
    throw Error("mismatched NCCL calls: rank 0 called {}, but rank {} called {}", text_of(0), rank,
                text_of(rank));
  }
}

// Every collective is an all-gather of the inputs, from which each rank takes what it needs.
void Launch::start_collective() {
  phase_ = Phase::collective;
  const Call& call = collectives_[current_];
  const Access input = call.input(*clique_);
  gather(input.empty() ? std::vector<std::byte>(call.count_bytes()) : contents(input));
}

void Launch::finish_collective() const {
  const Call& call = collectives_[current_];
  const Access output = call.output(*clique_);
  if (output.empty()) return;
  std::byte* result = data_of(output);
  const auto input_of = [&](int rank) { return &round_->buffers[1][rank * round_->buffers[0].size()]; };
  if (call.function == Function::all_gather || call.function == Function::broadcast) {
    std::memcpy(result, input_of(call.function == Function::broadcast ? call.root_or_peer : 0),
                output.row_bytes);
    return;
  }
  // NCCL promises no order, so this is not that of the CPU.
  const int64_t offset = call.function == Function::reduce_scatter ? clique_->rank * call.count_bytes() : 0;
  std::memcpy(result, input_of(clique_->size - 1) + offset, output.row_bytes);
  for (int rank = clique_->size - 2; rank >= 0; --rank) combine(input_of(rank) + offset, result, call);
}

}  // namespace strata::emulator::nccl
