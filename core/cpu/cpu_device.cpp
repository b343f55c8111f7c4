#include "core/cpu/cpu_device.h"

#include <hwy/targets.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "core/cpu/cpu_communicator.h"
#include "core/cpu/cpu_stream.h"
#include "core/error.h"
#include "core/random.h"
#include "core/text.h"

namespace strata {
namespace {

constexpr int64_t kHugePageBytes = int64_t{2} << 20;

std::string instruction_set_name(int64_t target) {
  if (target == HWY_AVX3) return "AVX-512";
  if (target == HWY_SCALAR || target == HWY_EMU128) return "portable";
  return hwy::TargetName(target);
}

std::string_view describe(cpu::Bf16Products products) {
  if (products == cpu::Bf16Products::amx) return " and AMX bf16";
  return products == cpu::Bf16Products::paired ? " with bf16" : " and widened bf16";
}

// Batch systems set these limits for each process, and the memory that is free does not show them.
std::string describe_process_limits() {
  std::string text;
  for (const auto& [resource, flag] : {std::pair{RLIMIT_AS, 'v'}, std::pair{RLIMIT_DATA, 'd'}}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
      text += fmt::format(" `ulimit -{}` allows this process {} in all.", flag,
                          format_bytes(static_cast<int64_t>(limit.rlim_cur)));
    }
  }
  return text;
}

// Starts on a huge page. The slack around it is never touched, so it takes no memory.
std::unique_ptr<Arena> map_arena(int64_t bytes) {
  const int64_t mapped_bytes = bytes + 2 * kHugePageBytes;
  void* mapping = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    const std::string cause = std::strerror(errno);
    throw Error("Cannot allocate {} of host memory: {}.{}", format_bytes(bytes), cause,
                describe_process_limits());
  }
  const uintptr_t gap = kHugePageBytes - reinterpret_cast<uintptr_t>(mapping) % kHugePageBytes;
  std::byte* start = static_cast<std::byte*>(mapping) + gap;
  madvise(start, bytes, MADV_HUGEPAGE);  // only a hint; ordinary pages work too
  ASAN_POISON_MEMORY_REGION(mapping, gap);
  ASAN_POISON_MEMORY_REGION(start + bytes, 2 * kHugePageBytes - gap);
  return std::make_unique<Arena>(std::span(start, bytes), [=] {
    ASAN_UNPOISON_MEMORY_REGION(mapping, mapped_bytes);
    munmap(mapping, mapped_bytes);
  });
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const CpuOptions& options)
      : threads_(options.threads > 0 ? options.threads : usable_cores()),
        disturbance_seed_(options.disturbance_seed) {
    const std::string instruction_set = cpu_instruction_sets().front();
    const bool has_bf16 = instruction_set == "AVX-512" && cpu::has_bf16_instructions();
    bf16_products_ =
        options.bf16_products.value_or(has_bf16 ? cpu::best_bf16_products() : cpu::Bf16Products::widened);
    STRATA_CHECK(has_bf16 || bf16_products_ == cpu::Bf16Products::widened);
    STRATA_CHECK(bf16_products_ != cpu::Bf16Products::amx || cpu::best_bf16_products() == bf16_products_);
    const HostMemory memory = host_memory();
    info_ = {.kind = "cpu",
             .description = fmt::format("CPU, {} thread{}, {}{}", threads_, threads_ == 1 ? "" : "s",
                                        instruction_set, has_bf16 ? describe(bf16_products_) : ""),
             .total_bytes = memory.total_bytes,
             .free_bytes = memory.free_bytes,
             .shares_host_memory = true,
             .has_bf16 = has_bf16};
  }

  const DeviceInfo& info() const override { return info_; }

  std::unique_ptr<Arena> allocate(Tier, int64_t bytes) override {
    STRATA_CHECK(bytes >= 0);
    std::unique_ptr<Arena> arena = map_arena(bytes);
    if (disturbance_seed_) std::memset(arena->bytes().data(), 0xff, bytes);  // NaN in every float type
    return arena;
  }

  std::unique_ptr<Arena> adopt(std::span<std::byte> pages) override {
    return std::make_unique<Arena>(pages, [] {});
  }

  std::unique_ptr<Stream> create_stream(StreamKind) override {
    std::optional<uint64_t> key;
    if (disturbance_seed_) key = random_bits(*disturbance_seed_, streams_created_++);
    return std::make_unique<cpu::CpuStream>(group_, threads_, bf16_products_, key);
  }

  std::unique_ptr<Event> create_event(Timing) override { return std::make_unique<cpu::CpuEvent>(group_); }

  int64_t scratch_bytes(const Op& op) override { return cpu::Kernels::scratch_bytes(op, threads_); }

  std::string describe_attention(const ops::AttentionShape&, DType) override { return "tiled"; }

  std::unique_ptr<Communicator> connect(std::unique_ptr<RankGroup> group) override {
    return cpu::open_cpu_communicator(std::move(group));
  }

 private:
  int threads_;
  std::optional<uint64_t> disturbance_seed_;
  cpu::Bf16Products bf16_products_;
  DeviceInfo info_;
  cpu::StreamGroup group_;
  std::atomic<uint64_t> streams_created_ = 0;
};

}  // namespace

std::unique_ptr<Device> open_cpu_device(const CpuOptions& options) {
  return std::make_unique<CpuDevice>(options);
}

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets())
    names.push_back(instruction_set_name(target));
  return names;
}

void select_cpu_instruction_set(const std::string& name) {
  hwy::SetSupportedTargetsForTest(0);
  if (name.empty()) return;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (instruction_set_name(target) == name) return hwy::SetSupportedTargetsForTest(target);
  }
  throw InputError("This machine has no instruction set named {}.", quote(name));
}

}  // namespace strata
