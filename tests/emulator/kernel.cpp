// Runs a kernel: its blocks one after another, and their threads as fibers, both in shuffled order.

#include "tests/emulator/kernel.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "core/random.h"
#include "tests/emulator/edges.h"
#include "tests/emulator/fibers.h"
#include "tests/emulator/machine.h"
#include "tests/emulator/races.h"
#include "tests/emulator/shared_memory.h"
#include "tests/emulator/tensor_cores.h"
#include "tests/emulator/touched_bytes.h"

// threadIdx, blockIdx, blockDim and gridDim.
extern "C" {
uint3 strata_emulator_thread_index, strata_emulator_block_index;
uint3 strata_emulator_block_size, strata_emulator_grid_size;
}

namespace strata::emulator {
namespace {

constexpr int kWarpSize = 32;
constexpr size_t kPackBytes = 16;

// Of dynamic shared memory: what a kernel has without asking, and the most that a GeForce card grants.
constexpr size_t kUsualSharedBytes = 48 << 10;
constexpr size_t kMostSharedBytes = 99 << 10;

struct Copy {
  void* to;
  const void* from;  // null: zeros
  int groups = 0;    // made since it started, its own included
};

struct Lane {
  WarpCall call = WarpCall::barrier;
  uint32_t mask = 0;
  int source = 0;
  uint64_t value = 0;
  uint64_t result = 0;
};

// Of one View. Where Views overlap, the first takes the access, so no byte counts twice.
struct Touches {
  TouchedBytes read, written;
};

void resume_thread(int thread);
void run_thread();

// Intrinsics take no context, so there is one of these. The machine's lock guards it.
struct Running {
  Fibers fibers{resume_thread, run_thread};
  SharedMemory shared, dynamic_shared;
  alignas(128) std::array<std::byte, kMostSharedBytes> dynamic_bytes;
  std::map<const void*, size_t> granted_bytes;  // by kernel
  Races races;

  const Launch* launch = nullptr;
  Module module;
  std::vector<Access> views;     // at their backing addresses, the writable ones first
  std::vector<Touches> touches;  // for each of them, if traffic is counted
  int threads = 0;
  bool faulty_tensor_cores = false;
  std::array<uint3, Fibers::kMaxThreads> thread_indices{};
  std::optional<Fault> fault;

  std::vector<int> at_barrier;
  int barrier_line = 0;
  std::array<uint32_t, Fibers::kMaxThreads / kWarpSize> waiting_lanes{};
  std::array<Lane, Fibers::kMaxThreads> lanes;
  std::array<WarpOperands, Fibers::kMaxThreads / kWarpSize> warp_operands{};
  std::array<std::vector<Copy>, Fibers::kMaxThreads> copies;  // that each thread has in flight
} running;

void resume_thread(int thread) {
  strata_emulator_thread_index = running.thread_indices[thread];
}

void run_thread() {
  std::vector<Copy>& copies = running.copies[running.fibers.current()];
  copies.clear();
  running.launch->run_thread(running.launch->parameters.data());
  if (!copies.empty()) trap(cudaErrorLaunchFailure, "an exit with copies in flight", __FILE__, __LINE__);
}

bool in_kernel() {
  return running.fibers.on_a_stack(reinterpret_cast<uintptr_t>(__builtin_frame_address(0)));
}

uint3 index_in(dim3 size, int64_t flat) {
  return {static_cast<unsigned>(flat % size.x), static_cast<unsigned>(flat / size.x % size.y),
          static_cast<unsigned>(flat / size.x / size.y)};
}

std::string text_of(uint3 index) {
  return fmt::format("({}, {}, {})", index.x, index.y, index.z);
}

// The fibers' frames are dropped without unwinding, so no argument may own memory.
template <typename... Args>
[[noreturn, gnu::noinline]] void fail(cudaError_t code, fmt::format_string<Args...> format, Args&&... args) {
  running.fault =
      Fault(code, "thread {} of block {}: {}", running.fibers.current(), text_of(strata_emulator_block_index),
            fmt::format(format, std::forward<Args>(args)...));
  running.fibers.abandon();
}

[[noreturn, gnu::noinline]] void fail_access(uintptr_t address, uint64_t bytes, bool writes) {
  const auto offset_in = [&](const Access& view) { return static_cast<int64_t>(address - view.address); };
  const auto distance = [&](const Access& view) {
    return std::max({-offset_in(view), offset_in(view) - view.extent_bytes() + 1, int64_t{0}});
  };
  const auto nearest =
      std::min_element(running.views.begin(), running.views.end(),
                       [&](const Access& a, const Access& b) { return distance(a) < distance(b); });
  const char* kind = writes ? "write" : "read";
  if (nearest == running.views.end())
    fail(cudaErrorIllegalAddress, "a {} in a launch that has no View", kind);
  fail(cudaErrorIllegalAddress,
       "out-of-bounds {} of {} bytes at byte {} of the nearest View, a {} one of {} rows of {} bytes, {} "
       "apart",
       kind, bytes, offset_in(*nearest), nearest->writes ? "writable" : "constant", nearest->rows,
       nearest->row_bytes, nearest->stride_bytes);
}

void check_race(Scope scope, uintptr_t address, uint64_t bytes, bool writes) {
  const std::optional<Race> race =
      running.races.touch(scope, address, bytes, writes, running.fibers.current());
  if (!race) return;
  const char* kind = writes ? "write" : "read";
  if (race->in_another_block) {
    fail(cudaErrorLaunchFailure, "its {} races with thread {} of another block", kind, race->thread);
  }
  fail(cudaErrorLaunchFailure, "missing barrier: its {} of {} memory races with thread {}", kind,
       scope == Scope::block ? "shared" : "device", race->thread);
}

Fault stall() {
  const std::string block = text_of(strata_emulator_block_index);
  for (int thread = 0; thread < running.threads; ++thread) {
    const uint32_t waiting = running.waiting_lanes[thread / kWarpSize];
    if ((waiting >> (thread % kWarpSize) & 1) == 0) continue;
    return {cudaErrorLaunchFailure,
            "block {} stalls: warp {} waits for lanes {:#x}, which exited or wait elsewhere", block,
            thread / kWarpSize, running.lanes[thread].mask & ~waiting};
  }
  return {cudaErrorLaunchFailure,
          "block {} stalls: {} of {} threads reached the barrier at line {}, and the others exited",
          block,
          running.at_barrier.size(),
          running.threads,
          running.barrier_line};
}

template <typename T>
void shuffle_order(std::vector<T>& items, uint64_t key) {
  for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[random_bits(key, i) % i]);
}

// A warp's lanes stay together, so that a warp which waits only for itself is done before the next starts.
std::vector<int> thread_order(int threads, uint64_t key) {
  std::vector<int> warps((threads + kWarpSize - 1) / kWarpSize);
  std::vector<int> lanes(kWarpSize);
  std::iota(warps.begin(), warps.end(), 0);
  std::iota(lanes.begin(), lanes.end(), 0);
  shuffle_order(warps, random_key(key, "warps"));
  std::vector<int> order;
  for (const int warp : warps) {
    shuffle_order(lanes, key + warp);
    for (const int lane : lanes) {
      if (warp * kWarpSize + lane < threads) order.push_back(warp * kWarpSize + lane);
    }
  }
  return order;
}

std::vector<int64_t> block_order(dim3 grid, int64_t edge_blocks, uint64_t key) {
  std::vector<int64_t> order = indices_at_edges(int64_t{grid.x} * grid.y * grid.z, edge_blocks);
  shuffle_order(order, random_key(key, "blocks"));
  return order;
}

void run_grid(const Launch& launch, const Settings& settings, uint64_t key) {
  running.launch = &launch;
  running.faulty_tensor_cores = settings.faulty_tensor_cores;
  running.module = launch.module();
  running.views = launch.views;
  std::partition(running.views.begin(), running.views.end(), [](const Access& view) { return view.writes; });
  running.touches.clear();
  for (const Access& view : running.views) {
    if (!settings.count_traffic) break;
    running.touches.push_back({TouchedBytes(view.extent_bytes()), TouchedBytes(view.extent_bytes())});
  }
  running.threads = static_cast<int>(launch.block.x * launch.block.y * launch.block.z);
  for (int i = 0; i < running.threads; ++i) running.thread_indices[i] = index_in(launch.block, i);
  running.fault.reset();
  running.at_barrier.clear();
  running.waiting_lanes = {};
  strata_emulator_block_size = launch.block;
  strata_emulator_grid_size = launch.grid;

  const std::vector<int> threads = thread_order(running.threads, key);
  const std::vector<int64_t> blocks = block_order(launch.grid, settings.edge_blocks, key);
  running.shared.begin_launch(running.module.shared);
  running.dynamic_shared.begin_launch({running.dynamic_bytes.data(), launch.shared_bytes});
  running.races.begin_launch();
  for (const int64_t block : blocks) {
    strata_emulator_block_index = index_in(launch.grid, block);
    running.shared.begin_block();
    running.dynamic_shared.begin_block();
    running.races.begin_block();
    if (!running.fibers.run(threads) && !running.fault) running.fault = stall();
    if (running.fault) break;
  }
  running.shared.end_launch();
  if (running.fault) throw Fault(*running.fault);
}

Traffic traffic_of_last(const Launch& launch) {
  Traffic traffic{launch.name};
  for (const Touches& touches : running.touches) {
    traffic.read_bytes += touches.read.count();
    traffic.written_bytes += touches.written.count();
  }
  return traffic;
}

void check_geometry(dim3 grid, dim3 block) {
  const auto within = [](dim3 size, dim3 limit) {
    return std::min({size.x, size.y, size.z}) >= 1 && size.x <= limit.x && size.y <= limit.y &&
           size.z <= limit.z;
  };
  if (!within(grid, {0x7fffffff, 65535, 65535})) {
    throw Fault(cudaErrorInvalidConfiguration, "the grid {} is empty or exceeds (2147483647, 65535, 65535)",
                text_of(grid));
  }
  if (!within(block, {1024, 1024, 64}) || block.x * block.y * block.z > Fibers::kMaxThreads) {
    throw Fault(cudaErrorInvalidConfiguration, "the block {} is empty, or exceeds 1024 threads or 64 in z",
                text_of(block));
  }
}

void check_shared_bytes(const Launch& launch) {
  const size_t allowed = running.granted_bytes.try_emplace(launch.kernel, kUsualSharedBytes).first->second;
  require(launch.shared_bytes <= allowed, "it takes {} bytes of shared memory, and was granted {}",
          launch.shared_bytes, allowed);
}

bool touch_shared(uintptr_t address, uint64_t bytes) {
  return running.dynamic_shared.touch(address, bytes) || running.shared.touch(address, bytes);
}

// The last lane of `mask` has arrived.
void complete_meeting(int warp, WarpCall call, uint32_t mask) {
  Lane* lanes = &running.lanes[warp * kWarpSize];
  uint32_t votes = 0;
  for (uint32_t rest = mask; rest != 0 && call == WarpCall::ballot; rest &= rest - 1) {
    votes |= lanes[std::countr_zero(rest)].value << std::countr_zero(rest);
  }
  for (uint32_t rest = mask; rest != 0; rest &= rest - 1) {
    const int index = std::countr_zero(rest);
    Lane& lane = lanes[index];
    if (lane.call != call || lane.mask != mask ||
        (call == WarpCall::matrix && lane.value != lanes[0].value)) {
      fail(cudaErrorLaunchFailure, "lane {} joins mask {:#x} with mask {:#x} or another intrinsic", index,
           mask, lane.mask);
    }
    lane.result = call == WarpCall::shuffle ? lanes[lane.source].value : votes;
    if (index != lane_index()) running.fibers.wake(warp * kWarpSize + index);
  }
  running.waiting_lanes[warp] &= ~mask;
  if (call == WarpCall::barrier) running.races.pass_warp_barrier(warp);
}

}  // namespace

void enqueue_kernel(cudaStream_t stream, Launch launch) {
  const std::string name = launch.name;
  call(name, [&](Machine& machine) {
    check_geometry(launch.grid, launch.block);
    check_shared_bytes(launch);
    std::erase_if(launch.views, [](const Access& view) { return view.empty(); });
    std::vector<Access> accesses = launch.views;
    for (Access& view : launch.views) {
      machine.require_on_device(view);
      const Allocation& allocation = machine.memory.holder(view);
      view.address += allocation.backing - allocation.address;
    }
    const uint64_t key = random_bits(machine.settings.seed, machine.counts.launches++);
    auto run = [&machine, launch = std::move(launch), key] {
      run_grid(launch, machine.settings, key);
      if (machine.settings.count_traffic) machine.traffic.push_back(traffic_of_last(launch));
      return true;
    };
    machine.enqueue(stream, {name, std::move(accesses), std::move(run)});
  });
}

void block_barrier(int line) {
  if (!running.at_barrier.empty() && line != running.barrier_line) {
    fail(cudaErrorLaunchFailure, "divergent barriers, at lines {} and {}", running.barrier_line, line);
  }
  running.barrier_line = line;
  if (std::ssize(running.at_barrier) + 1 < running.threads) {
    running.at_barrier.push_back(running.fibers.current());
    return running.fibers.sleep();
  }
  for (const int thread : running.at_barrier) running.fibers.wake(thread);
  running.at_barrier.clear();
  running.races.pass_block_barrier();
}

int lane_index() {
  return running.fibers.current() & (kWarpSize - 1);
}

uint64_t meet_warp(WarpCall call, uint32_t mask, uint64_t value, int source) {
  const int thread = running.fibers.current();
  const int warp = thread / kWarpSize;
  if (const int lanes = running.threads - warp * kWarpSize; lanes < kWarpSize) mask &= (1U << lanes) - 1;
  if ((mask >> lane_index() & 1) == 0)
    fail(cudaErrorLaunchFailure, "its own lane is not in mask {:#x}", mask);
  if (call == WarpCall::shuffle && (mask >> source & 1) == 0) {
    fail(cudaErrorLaunchFailure, "a shuffle reads lane {}, which is not among the lanes {:#x}", source, mask);
  }
  running.lanes[thread] = {call, mask, source, value};
  running.waiting_lanes[warp] |= 1U << lane_index();
  if ((running.waiting_lanes[warp] & mask) == mask) {
    complete_meeting(warp, call, mask);
  } else {
    running.fibers.sleep();
  }
  return running.lanes[thread].result;
}

// The lane that comes last runs on, so it has done the work before any other wakes.
void run_in_warp(void (*instruction)(const WarpOperands&), void* own) {
  const int warp = running.fibers.current() / kWarpSize;
  if (running.threads - warp * kWarpSize < kWarpSize) fail(cudaErrorLaunchFailure, "its warp is not whole");
  const bool is_last = std::popcount(running.waiting_lanes[warp]) == kWarpSize - 1;
  running.warp_operands[warp][lane_index()] = own;
  meet_warp(WarpCall::matrix, 0xffffffffU, reinterpret_cast<uintptr_t>(instruction), 0);
  if (is_last && !running.faulty_tensor_cores) instruction(running.warp_operands[warp]);
}

void* dynamic_shared_memory() {
  return running.dynamic_bytes.data();
}

void check_shared_pack(const void* address, bool writes) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  if (at % kPackBytes != 0) fail(cudaErrorMisalignedAddress, "a misaligned access to shared memory");
  if (!touch_shared(at, kPackBytes)) fail(cudaErrorIllegalAddress, "an access outside shared memory");
  check_race(Scope::block, at, kPackBytes, writes);
}

// A copy may write at any time until it is finished, so it counts as a write at both ends.
void start_copy(void* shared, const void* global, bool present) {
  const auto from = reinterpret_cast<uintptr_t>(global);
  if (from % kPackBytes != 0) fail(cudaErrorMisalignedAddress, "a copy from a misaligned address");
  if (present) check_access(from, kPackBytes, false);
  check_shared_pack(shared, true);
  std::memset(shared, kPoison, kPackBytes);
  running.copies[running.fibers.current()].push_back({shared, present ? global : nullptr});
}

void group_copies() {
  for (Copy& copy : running.copies[running.fibers.current()]) ++copy.groups;
}

void finish_copy_groups(int pending) {
  std::vector<Copy>& copies = running.copies[running.fibers.current()];
  const auto is_due = [&](const Copy& copy) { return copy.groups > pending; };
  for (const Copy& copy : copies) {
    if (!is_due(copy)) break;
    check_shared_pack(copy.to, true);
    copy.from == nullptr ? std::memset(copy.to, 0, kPackBytes) : std::memcpy(copy.to, copy.from, kPackBytes);
  }
  std::erase_if(copies, is_due);
}

void finish_copies() {
  group_copies();
  finish_copy_groups(0);
}

void check_access(uintptr_t address, uint64_t bytes, bool writes) {
  if (running.fibers.on_a_stack(address) || !in_kernel()) return;
  for (const Access& view : running.views) {
    if (!view.contains(address, bytes) || (writes && !view.writes)) continue;
    if (!running.touches.empty()) {
      Touches& touches = running.touches[&view - running.views.data()];
      (writes ? touches.written : touches.read).touch(address - view.address, bytes);
    } else if (view.writes) {
      check_race(Scope::launch, address, bytes, writes);
    }
    return;
  }
  if (touch_shared(address, bytes)) return check_race(Scope::block, address, bytes, writes);
  const auto within = [&](std::span<const std::byte> range) {
    return address - reinterpret_cast<uintptr_t>(range.data()) < range.size();
  };
  if (writes || !(within(running.module.image) || within(running.launch->parameters))) {
    fail_access(address, bytes, writes);
  }
}

void trap(cudaError_t code, const char* what, const char* file, int line) {
  if (in_kernel()) fail(code, "{} at {}:{}", what, file, line);
  std::fprintf(stderr, "%s:%d: %s in host code\n", file, line, what);
  std::abort();
}

}  // namespace strata::emulator

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  using namespace strata::emulator;
  return call(__func__, [&](Machine&) {
    require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize, "attribute {} is not emulated",
            int{attribute});
    require(std::cmp_less_equal(value, kMostSharedBytes),
            "{} bytes of shared memory are more than a GeForce card has", value);
    running.granted_bytes[kernel] = value;
  });
}
