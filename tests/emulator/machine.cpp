#include "tests/emulator/machine.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <utility>

namespace strata::emulator {
namespace {

struct Process {
  Process() {
    if (const char* seed = std::getenv("STRATA_EMULATOR_SEED")) {
      machine.settings.seed = std::strtoull(seed, nullptr, 10);
    }
    machine.streams.restart(machine.settings.seed);
  }

  std::recursive_mutex mutex;
  Machine machine;
  std::optional<Fault> fault;
  bool in_call = false;
};

// Never destroyed, since other static objects may still free memory as the process ends.
Process& process() {
  static Process& instance = *new Process;
  return instance;
}

thread_local cudaError_t thread_error = cudaSuccess;

// Thrown by a queued operation, and so not the fault of the call that happened to run it.
struct LateFault : Fault {
  using Fault::Fault;
};

void record(Process& state, const Fault& fault) {
  if (state.fault) return;
  state.fault = fault;
  std::fprintf(stderr, "CUDA emulator: %s\n", fault.what());
}

cudaError_t run(std::string_view name, const Action& action, bool despite_fault) {
  Process& state = process();
  const std::lock_guard lock(state.mutex);
  if (state.in_call) {
    record(state, Fault(cudaErrorNotPermitted, "{}: called from an operation on a stream", name));
    return cudaErrorNotPermitted;
  }
  if (!state.fault || despite_fault) {
    state.in_call = true;
    try {
      action(state.machine);
    } catch (const LateFault& fault) {
      record(state, fault);
    } catch (const Fault& fault) {
      record(state, Fault(fault.code(), "{}: {}", name, fault.what()));
    }
    state.in_call = false;
  }
  if (!state.fault) return cudaSuccess;
  state.machine.streams.restart(state.machine.settings.seed);
  return state.fault->code();
}

}  // namespace

void Machine::enqueue(cudaStream_t stream, Operation operation) {
  std::erase_if(operation.accesses, [](const Access& access) { return access.empty(); });
  for (const Access& access : operation.accesses) memory.holder(access);
  operation.run = [name = operation.name, run = std::move(operation.run)] {
    try {
      return run();
    } catch (const Fault& fault) {
      throw LateFault(fault.code(), "{}: {}", name, fault.what());
    } catch (const std::exception& error) {
      throw LateFault(cudaErrorLaunchFailure, "{}: {}", name, error.what());
    }
  };
  streams.enqueue(stream, std::move(operation));
}

void Machine::require_on_device(const Access& access) const {
  if (access.empty() || memory.holder(access).space == Space::device) return;
  throw Fault(cudaErrorIllegalAddress, "{} are host memory", describe(access));
}

std::function<bool()> Machine::counted(Traffic moved, std::function<bool()> run) {
  if (!settings.count_traffic) return run;
  return [this, moved = std::move(moved), run = std::move(run)] {
    traffic.push_back(moved);
    return run();
  };
}

cudaError_t call(std::string_view name, const Action& action) {
  return run(name, action, false);
}

cudaError_t call_to_release(std::string_view name, const Action& action) {
  return run(name, action, true);
}

cudaError_t fail_once(cudaError_t code) {
  return thread_error = code;
}

cudaError_t last_error(bool clear) {
  const std::lock_guard lock(process().mutex);
  if (process().fault) return process().fault->code();
  return clear ? std::exchange(thread_error, cudaSuccess) : thread_error;
}

const char* fault_text() {
  const std::lock_guard lock(process().mutex);
  return process().fault ? process().fault->what() : nullptr;
}

void reset(const Settings& settings) {
  const std::lock_guard lock(process().mutex);
  process().fault.reset();
  process().machine.settings = settings;
  process().machine.traffic.clear();
  process().machine.streams.restart(settings.seed);
  thread_error = cudaSuccess;
}

Counts counts() {
  const std::lock_guard lock(process().mutex);
  Counts all = process().machine.counts;
  all.synchronizations = process().machine.synchronizations[std::this_thread::get_id()];
  return all;
}

std::vector<Traffic> take_traffic() {
  const std::lock_guard lock(process().mutex);
  return std::exchange(process().machine.traffic, {});
}

std::byte* backing(const void* address) {
  const std::lock_guard lock(process().mutex);
  return process().machine.memory.backing(address);
}

bool hold_device_memory(int64_t bytes) {
  const std::lock_guard lock(process().mutex);
  return process().machine.memory.hold(bytes);
}

cudaError_t enqueue_exchange(cudaStream_t stream, std::string name, std::vector<Access> accesses,
                             std::function<bool()> poll) {
  return call(name, [&](Machine& machine) {
    auto run = [&machine, poll = std::move(poll)] {
      const bool is_over = poll();
      if (is_over) machine.host_watch.accept_shared_writes();
      return is_over;
    };
    machine.enqueue(stream, {name, std::move(accesses), std::move(run), true});
  });
}

}  // namespace strata::emulator
