// A strict stand-in for the part of NCCL that Strata calls, over MPI. Where NCCL may do either of two things,
// it does the less convenient: sends are not buffered, and a non-blocking call reaches its stream only once
// its communicator has been polled. NCCL's kernels wait for the one issued before to start, on any
// communicator; here they wait for it to end.
//
// As in NCCL, a communicator takes device memory when it first sends to a peer or receives from it, and for
// each algorithm in the first collective of a size that suits it, unless NCCL_RUNTIME_CONNECT is 0.
//
// STRATA_EMULATOR_NCCL_FAULT plants a fault. With `p2p`, no launch ends unless NCCL_P2P_DISABLE is 1. With
// `network`, none ends and the communicator reports an asynchronous error. With `abort` or `p2p`,
// ncclCommAbort ends the launches but never returns, as when it waits for a rank that does not call it. With
// `launch`, a blocking call returns only once it is aborted. With `isolated`, ranks cannot open each other's
// GPUs. With `old`, the version is 2.26.5.

#include <nccl.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <string_view>
#include <thread>
#include <utility>

#include "core/error.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/nccl/launch.h"
#include "tests/emulator/nccl/meters.h"

using namespace strata::emulator;
using namespace strata::emulator::nccl;

extern "C" {
__attribute__((visibility("default"))) Meters strata_nccl_meters;
}

struct ncclComm {
  ~ncclComm() {
    hold_device_memory(-held_bytes);
    strata_nccl_meters.held_bytes -= held_bytes;
  }

  std::shared_ptr<Clique> clique = std::make_shared<Clique>();
  bool blocking = false;
  std::set<std::string> connections;
  int64_t held_bytes = 0;
  bool network_fault = false;
  bool finalized = false;

  // What the last call left to do. It is done when the thread that made the call has polled twice.
  int polls_left = 0;
  std::thread::id caller;
  std::vector<Call> calls;
  cudaStream_t stream = nullptr;

  bool launched = false;
  void* token = nullptr;  // a byte of device memory that every launch writes
  std::mutex in_use;
};

namespace {

struct Id {
  int maker = 0;  // in MPI_COMM_WORLD
  int tag = 0;
};

struct Process {
  int ids = 0;
  int communicators = 0;
  std::weak_ptr<Launch> last_launch;
};
Process process;

struct Group {
  int depth = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Call> calls;
};
thread_local Group group;
std::mutex last_error_mutex;
std::string last_error;

bool variable_is(const char* name, std::string_view value) {
  const char* actual = std::getenv(name);
  return actual != nullptr && actual == value;
}

ncclResult_t refuse(ncclResult_t result, std::string_view reason) {
  const std::lock_guard lock(last_error_mutex);
  last_error = reason;
  return result;
}

// The frame of each call on a communicator.
template <typename Action>
ncclResult_t with(ncclComm_t comm, const Action& action) {
  if (comm == nullptr) return refuse(ncclInvalidArgument, "The communicator is null.");
  const std::unique_lock lock(comm->in_use, std::try_to_lock);
  if (!lock) return refuse(ncclInvalidUsage, "Two threads are in one communicator.");
  return action();
}

ncclResult_t require_ready(const ncclComm& comm) {
  if (comm.polls_left > 0) return refuse(ncclInvalidArgument, "The previous call is still in progress.");
  return comm.finalized ? refuse(ncclInvalidArgument, "The communicator is finalized.") : ncclSuccess;
}

ncclResult_t defer(ncclComm& comm) {
  if (comm.blocking) return ncclSuccess;
  comm.polls_left = 2;
  comm.caller = std::this_thread::get_id();
  return ncclInProgress;
}

// The id's maker hears from every rank, and tells them all who they are in MPI_COMM_WORLD.
MPI_Comm meet(const Id& id, int size, int rank) {
  int own = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  std::vector<int> members(size);
  if (own == id.maker) {
    members[rank] = own;
    for (int i = 1; i < size; ++i) {
      MPI_Status status;
      int member = 0;
      MPI_Recv(&member, 1, MPI_INT, MPI_ANY_SOURCE, id.tag, MPI_COMM_WORLD, &status);
      members.at(member) = status.MPI_SOURCE;
    }
    for (const int member : members) {
      if (member != own) MPI_Send(members.data(), size, MPI_INT, member, id.tag, MPI_COMM_WORLD);
    }
  } else {
    MPI_Send(&rank, 1, MPI_INT, id.maker, id.tag, MPI_COMM_WORLD);
    MPI_Recv(members.data(), size, MPI_INT, id.maker, id.tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  MPI_Group world = MPI_GROUP_NULL;
  MPI_Group part = MPI_GROUP_NULL;
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  MPI_Group_incl(world, size, members.data(), &part);
  MPI_Comm_create_group(MPI_COMM_WORLD, part, 0, &comm);
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  MPI_Group_free(&part);
  MPI_Group_free(&world);
  return comm;
}

ncclResult_t check_arguments(const Call& call, const Clique& clique) {
  if (call.type < 0 || call.type > ncclBfloat16 || (call.op != ncclSum && call.op != ncclMax) ||
      call.count_bytes() * clique.size > int64_t{1} << 30) {
    return refuse(ncclInvalidArgument, "This type, operation or size is not emulated.");
  }
  if (call.root_or_peer < 0 || call.root_or_peer >= clique.size)
    return refuse(ncclInvalidArgument, "No such rank.");
  const Access input = call.input(clique);
  const Access output = call.output(clique);
  if ((!input.empty() && backing(call.from) == call.from) ||
      (!output.empty() && backing(call.to) == call.to)) {
    return refuse(ncclInvalidArgument, "A buffer is not device memory.");
  }
  const int64_t offset = clique.rank * call.count_bytes();
  const bool in_place = input.address + (call.function == Function::reduce_scatter ? offset : 0) ==
                        output.address + (call.function == Function::all_gather ? offset : 0);
  if (!input.empty() && !output.empty() && overlap(input, output) && !in_place) {
    return refuse(ncclInvalidArgument, "The buffers overlap, but not as an in-place call requires.");
  }
  return ncclSuccess;
}

ncclResult_t add(const Call& call, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  const ncclResult_t result = with(comm, [&] {
    if (const ncclResult_t state = require_ready(*comm); state != ncclSuccess) return state;
    if (const ncclResult_t state = check_arguments(call, *comm->clique); state != ncclSuccess) return state;
    if (group.comm != nullptr && (group.comm != comm || group.stream != stream)) {
      return refuse(ncclInvalidUsage, "A group of several communicators or streams is not emulated.");
    }
    group.comm = comm;
    group.stream = stream;
    group.calls.push_back(call);
    return ncclSuccess;
  });
  const ncclResult_t end = ncclGroupEnd();
  return result == ncclSuccess ? end : result;
}

ncclResult_t connect(ncclComm& comm, const std::string& what) {
  if (comm.clique->size == 1 || !comm.connections.insert(what).second) return ncclSuccess;
  if (variable_is("STRATA_EMULATOR_NCCL_FAULT", "isolated"))
    return refuse(ncclUnhandledCudaError, "Cuda failure 101 'invalid device ordinal'");
  const int64_t bytes = strata_nccl_meters.bytes_of_connection;
  if (!hold_device_memory(bytes)) return refuse(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
  comm.held_bytes += bytes;
  strata_nccl_meters.held_bytes += bytes;
  return ncclSuccess;
}

std::string connection_for(const Call& call) {
  if (!call.collective())
    return fmt::format("{} {}", call.function == Function::send ? "to" : "from", call.root_or_peer);
  return call.count_bytes() < 1024 ? "tree" : "ring";
}

ncclResult_t enqueue(ncclComm& comm) {
  ++strata_nccl_meters.launches;
  if (!comm.blocking) ++strata_nccl_meters.threads;
  std::vector<Access> accesses;
  for (const Call& call : comm.calls) {
    if (const ncclResult_t result = connect(comm, connection_for(call)); result != ncclSuccess) return result;
    accesses.push_back(call.input(*comm.clique));
    accesses.push_back(call.output(*comm.clique));
  }
  // Launches of one communicator that no stream or event orders show up as a race on this byte.
  accesses.push_back(Access::writing(comm.token, 1));
  const std::string name = comm.calls.front().describe();
  const auto launch =
      std::make_shared<Launch>(comm.clique, std::exchange(comm.calls, {}), process.last_launch);
  process.last_launch = launch;
  comm.launched = true;
  const cudaError_t status =
      enqueue_exchange(comm.stream, name, std::move(accesses), [launch] { return launch->poll(); });
  return status == cudaSuccess ? ncclSuccess : refuse(ncclUnhandledCudaError, cudaGetErrorString(status));
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version =
      variable_is("STRATA_EMULATOR_NCCL_FAULT", "old") ? NCCL_VERSION(2, 26, 5) : NCCL_VERSION(2, 27, 3);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[] = {"no error",         "CUDA error",    "system error", "internal error",
                                    "invalid argument", "invalid usage", "remote error", "in progress"};
  return kTexts[result];
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local std::string copy;
  const std::lock_guard lock(last_error_mutex);
  copy = last_error;
  return copy.c_str();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* unique_id) {
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) return refuse(ncclSystemError, "The stand-in for NCCL works only under mpirun.");
  Id id{.tag = ++process.ids};
  MPI_Comm_rank(MPI_COMM_WORLD, &id.maker);
  *unique_id = {};
  std::memcpy(unique_id->internal, &id, sizeof id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId unique_id, int rank,
                                    ncclConfig_t* config) {
  const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
  if (config == nullptr || config->magic != initial.magic)
    return refuse(ncclInvalidArgument, "The configuration was not initialised.");
  Id id;
  std::memcpy(static_cast<void*>(&id), unique_id.internal, sizeof id);
  if (id.tag == 0 || rank < 0 || rank >= size)
    return refuse(ncclInvalidArgument, "The id or the rank is wrong.");
  if (process.communicators++ > 0 && !variable_is("NCCL_LAUNCH_ORDER_IMPLICIT", "1")) {
    return refuse(ncclInvalidUsage, "Two communicators can deadlock without NCCL_LAUNCH_ORDER_IMPLICIT=1.");
  }
  *comm = new ncclComm;
  (*comm)->blocking = config->blocking != 0;
  cudaMalloc(&(*comm)->token, 1);
  (*comm)->network_fault = variable_is("STRATA_EMULATOR_NCCL_FAULT", "network");
  Clique& clique = *(*comm)->clique;
  clique.mpi = meet(id, size, rank);
  clique.rank = rank;
  clique.size = size;
  clique.stuck = (*comm)->network_fault ||
                 (variable_is("STRATA_EMULATOR_NCCL_FAULT", "p2p") && !variable_is("NCCL_P2P_DISABLE", "1"));
  for (const char* algorithm : {"ring", "tree"}) {
    if (!variable_is("NCCL_RUNTIME_CONNECT", "0")) break;
    if (const ncclResult_t result = connect(**comm, algorithm); result != ncclSuccess) return result;
  }
  return defer(**comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return with(comm, [&] {
    *state = ncclSuccess;
    if (comm->polls_left == 0) {
      if (comm->network_fault && comm->launched)
        *state = refuse(ncclRemoteError, "A peer closed its connection.");
    } else if (comm->caller != std::this_thread::get_id() || --comm->polls_left > 0) {
      *state = ncclInProgress;
    } else if (!comm->calls.empty()) {
      *state = enqueue(*comm);
    }
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return with(comm, [&] {
    if (const ncclResult_t state = require_ready(*comm); state != ncclSuccess) return state;
    comm->finalized = true;
    return defer(*comm);
  });
}

// Freeing the token faults the device if the host has not waited for the communicator's launches.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  STRATA_CHECK(comm->finalized && comm->polls_left == 0);
  cudaFree(comm->token);
  MPI_Comm_free(&comm->clique->mpi);
  --process.communicators;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const ncclResult_t result = with(comm, [&] {
    comm->clique->aborted = true;
    return ncclSuccess;
  });
  STRATA_CHECK(result == ncclSuccess);
  const bool hangs =
      variable_is("STRATA_EMULATOR_NCCL_FAULT", "abort") || variable_is("STRATA_EMULATOR_NCCL_FAULT", "p2p");
  if (hangs) std::this_thread::sleep_for(std::chrono::hours(24));
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return refuse(ncclInvalidUsage, "No group was started.");
  if (--group.depth > 0 || group.comm == nullptr) return ncclSuccess;
  Group ended = std::exchange(group, {});
  if (ended.comm->blocking && variable_is("STRATA_EMULATOR_NCCL_FAULT", "launch")) {
    for (const auto clique = ended.comm->clique; !clique->aborted;)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return refuse(ncclInternalError, "The communicator was aborted.");
  }
  return with(ended.comm, [&] {
    ended.comm->calls = std::move(ended.calls);
    ended.comm->stream = ended.stream;
    return ended.comm->blocking ? enqueue(*ended.comm) : defer(*ended.comm);
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({Function::all_reduce, from, to, count, type, op}, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return add({Function::all_gather, from, to, count, type}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return add({Function::reduce_scatter, from, to, count, type, op}, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return add({Function::reduce, from, to, count, type, op, root}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({Function::broadcast, from, to, count, type, ncclSum, root}, comm, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({Function::send, from, nullptr, count, type, ncclSum, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({Function::receive, nullptr, to, count, type, ncclSum, peer}, comm, stream);
}
