#pragma once

// What one NCCL group does once its stream gets there.

#include <mpi.h>
#include <nccl.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tests/emulator/access.h"

namespace strata::emulator::nccl {

// Shared by a communicator and its launches, which may outlive it.
struct Clique {
  MPI_Comm mpi = MPI_COMM_NULL;
  int rank = 0;
  int size = 0;
  bool stuck = false;  // no launch ever ends, until it is aborted
  std::atomic<bool> aborted = false;
};

enum class Function : uint8_t { all_reduce, all_gather, reduce_scatter, reduce, broadcast, send, receive };

struct Call {
  Function function = Function::all_reduce;
  const void* from = nullptr;
  void* to = nullptr;
  size_t count = 0;
  ncclDataType_t type = ncclFloat32;
  ncclRedOp_t op = ncclSum;
  int root_or_peer = 0;

  bool collective() const { return function != Function::send && function != Function::receive; }
  int64_t count_bytes() const;

  // Either is empty where this rank's pointer is not used.
  Access input(const Clique& clique) const;
  Access output(const Clique& clique) const;

  // What must be the same on every rank.
  std::string describe() const;
};

// MPI requests and the buffers that they use.
struct Round;

class Launch {
 public:
  // It does not start while `previous` exists.
  Launch(std::shared_ptr<Clique> clique, const std::vector<Call>& calls, std::weak_ptr<Launch> previous);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();

  // True once it has ended. Throws an Error if the ranks disagree.
  bool poll();

 private:
  enum class Phase : uint8_t { waiting, messages, comparing, collective };

  void start_messages();
  void finish_messages();
  void start_comparing();
  void finish_comparing() const;
  void start_collective();
  void finish_collective() const;
  void gather(std::vector<std::byte> own);

  std::shared_ptr<Clique> clique_;
  std::vector<Call> messages_;
  std::vector<Call> collectives_;
  std::weak_ptr<Launch> previous_;
  Phase phase_ = Phase::waiting;
  size_t current_ = 0;  // in collectives_
  std::unique_ptr<Round> round_;
};

}  // namespace strata::emulator::nccl
