#include <sys/resource.h>

#include "core/conformance/conformance.h"
#include "core/cpu/cpu_device.h"
#include "core/cuda/plugin_loader.h"
#include "core/error.h"
#include "core/io/io_queue.h"
#include "core/text.h"
#include "launcher/commands/commands.h"

namespace strata::launcher {
namespace {

struct Finding {
  std::string topic;
  std::string text;
  bool ok = true;
};

void check_kernels(Device& device, std::vector<Finding>& findings) {
  constexpr size_t kMostListed = 10;
  std::vector<conformance::Case> cases = conformance::kernel_cases(conformance::Depth::full);
  for (conformance::Case& added : conformance::stream_cases()) cases.push_back(std::move(added));
  const std::vector<conformance::Failure> failures = conformance::run_cases(device, cases);
  findings.push_back({"kernels",
                      fmt::format("{} of {} checks pass on {}", cases.size() - failures.size(), cases.size(),
                                  device.info().kind),
                      failures.empty()});
  for (size_t i = 0; i < failures.size() && i < kMostListed; ++i) {
    findings.push_back({"kernels", fmt::format("{}: {}", failures[i].name, failures[i].message), false});
  }
}

void check_gpu(std::vector<Finding>& findings) {
  if (!has_nvidia_driver())
    return findings.push_back({"gpu", "no NVIDIA driver is installed, so jobs run on the CPU"});
  try {
    const std::unique_ptr<Device> gpu = open_cuda_device({});
    const DeviceInfo& info = gpu->info();
    findings.push_back({"gpu", fmt::format("{}, {} free of {}", info.description,
                                           format_bytes(info.free_bytes), format_bytes(info.total_bytes))});
    findings.push_back(
        {"attention",
         gpu->describe_attention({.heads = 8, .kv_heads = 2, .head_size = 128, .scale = 1}, DType::bf16)});
    check_kernels(*gpu, findings);
  } catch (const Error& error) {
    findings.push_back({"gpu", error.what(), false});
  }
}

// Offloading works with any one engine and under any limit, so none of this is a fault.
void check_disk_io(std::vector<Finding>& findings) {
  for (const IoEngine engine : kIoEngines) {
    const std::string refusal = why_unavailable(engine);
    findings.push_back(
        {"disk I/O", refusal.empty() ? fmt::format("{} is available", name_of(engine)) : refusal});
  }
  rlimit limit = {};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  findings.push_back(
      {"memlock", limit.rlim_cur == RLIM_INFINITY
                      ? "no limit"
                      : fmt::format("limited to {} by ulimit -l, which does not bound pinning for a GPU",
                                    format_bytes(static_cast<int64_t>(limit.rlim_cur)))});
}

// Checks this machine: its CPU, memory, I/O engines and GPU, and every kernel. Having no GPU is no fault.
std::vector<Finding> diagnose() {
  const std::unique_ptr<Device> cpu = open_cpu_device({});
  const HostMemory memory = host_memory();
  std::vector<Finding> findings = {
      {"cpu", cpu->info().description + (cpu->info().has_bf16 ? "" : " without bf16")},
      {"memory",
       fmt::format("{} free of {}", format_bytes(memory.free_bytes), format_bytes(memory.total_bytes))}};
  check_disk_io(findings);
  check_kernels(*cpu, findings);
  check_gpu(findings);
  return findings;
}

}  // namespace

int run_doctor(const Invocation& invocation, const engine::Environment& /*process*/) {
  bool all_ok = true;
  std::string lines;
  Json::Array findings;
  for (const Finding& finding : diagnose()) {
    all_ok = all_ok && finding.ok;
    lines += fmt::format("{:<6} {:<9} {}\n", finding.ok ? "ok" : "FAULT", finding.topic,
                         neutralize_line(finding.text));
    findings.emplace_back(Json::Object{{"topic", finding.topic}, {"text", finding.text}, {"ok", finding.ok}});
  }
  const Json json = Json::Object{{"ok", all_ok}, {"findings", findings}};
  print_result(invocation.json ? json.dump() + '\n' : lines);
  return all_ok ? kFinished : kFailed;
}

}  // namespace strata::launcher
