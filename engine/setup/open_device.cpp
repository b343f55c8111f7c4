#include "engine/setup/open_device.h"

#include <functional>
#include <map>
#include <set>
#include <utility>

#include "core/conformance/conformance.h"
#include "core/cpu/cpu_device.h"
#include "core/error.h"
#include "engine/setup/cores.h"
#include "models/dry_run.h"

namespace strata::engine {
namespace {

// Nothing if `auto` finds no GPU to use.
std::unique_ptr<Device> find_gpu(const Job& job, const CudaOptions& options, Reporter& reporter) {
  if (job.device == job::DeviceChoice::cpu || (!job.device && !has_nvidia_driver())) return nullptr;
  try {
    return open_cuda_device(options);
  } catch (const InputError& error) {
    if (job.device) throw;
    reporter.notice(fmt::format("Running on the CPU. {}", error.what()));
    return nullptr;
  }
}

std::set<conformance::Feature> features_of(const Job& job, const Model& model, bool fp8_products) {
  using enum conformance::Feature;
  std::set<conformance::Feature> used;
  if (!model.routers.empty()) used.insert(experts);
  if (model.largest_quantized() > 0) used.insert(quantized_weights);
  if (fp8_products) used.insert(fp8);
  if (job.optimizer.state == DType::dynamic8) used.insert(moments_in_8_bits);
  if (job.parallel.transport != Transport::fp32) used.insert(transport);
  return used;
}

std::vector<conformance::Failure> failures_of(Device& device, const Model& model, DType dtype,
                                              const std::set<conformance::Feature>& used) {
  std::vector<conformance::Case> cases = conformance::kernel_cases(conformance::Depth::quick);
  const auto add = [&](const std::vector<conformance::Case>& more) {
    cases.insert(cases.end(), more.begin(), more.end());
  };
  for (const ops::AttentionShape& shape : model.attention_shapes)
    add(conformance::attention_cases(shape, dtype));
  if (device.info().kind == "cuda") add(conformance::many_tile_cases());
  std::erase_if(cases,
                [&](const conformance::Case& each) { return !std::ranges::includes(used, each.features); });
  return conformance::run_cases(device, cases);
}

// False if there is no slower way left.
bool apply(conformance::Remedy remedy, CudaOptions& options) {
  if (remedy == conformance::Remedy::unfused_products) return std::exchange(options.fuses_products, false);
  if (remedy == conformance::Remedy::none || options.attention == CudaAttention::tiled) return false;
  options.attention =
      options.attention == CudaAttention::fastest ? CudaAttention::fused : CudaAttention::tiled;
  return true;
}

std::string describe(conformance::Remedy remedy, const CudaOptions& options) {
  if (remedy == conformance::Remedy::unfused_products)
    return "cuBLAS for LoRA and the gated products, which takes up to 18 more launches a block, and takes "
           "any delta rule token by token and any experts without tensor cores, which is many times slower";
  return options.attention == CudaAttention::fused
             ? fmt::format("Strata's fused attention, {}", kCostOfFusedAttention)
             : fmt::format("tiled attention, {}", kCostOfTiledAttention);
}

offload::StoreOptions store_for(const Job& job, Purpose purpose, const Environment& environment) {
  offload::StoreOptions store = {
      .folders = job.offload.nvme_paths, .engine = job.offload.io, .system_calls = environment.system_calls};
  if (store.folders.empty())
    store.folders = {purpose == Purpose::train ? job.output : environment.cache_folder};
  if (store.folders.front().empty()) store.folders = {"."};
  return store;
}

}  // namespace

RankDevice::RankDevice(const Job& job, Purpose purpose, const Environment& environment, Ranks& ranks)
    : ranks_(ranks),
      options_{.emulated = job.device == job::DeviceChoice::cuda_emulated,
               .local_rank = ranks.local_rank(),
               .attention = job.deterministic ? CudaAttention::fused : CudaAttention::fastest,
               .reporter = &ranks.reporter()},
      device_(environment.device) {
  ranks.together([&] {
    if (device_ != nullptr) return;
    own_device_ = find_gpu(job, options_, ranks.reporter());
    if (own_device_)
      binding_.emplace(own_device_->info().pci_address, job.threads.value_or(1), ranks.reporter());
  });
  const bool bound_by_mpirun = environment.bound_by_mpirun && !(binding_ && binding_->binds_threads());
  threads_ = static_cast<int>(job.threads.value_or(share_cores(ranks, bound_by_mpirun)));
  ranks.together([&] {
    if (device_ != nullptr) return;
    if (!own_device_) own_device_ = open_cpu_device({.threads = threads_});
    device_ = own_device_.get();
  });
  ranks.expect_same("the kind of device", device_->info().kind,
                    "Start one rank for each GPU, or set device: cpu.");
  machines_.emplace(device_->info(), threads_, job.memory, store_for(job, purpose, environment),
                    environment.cache_folder, ranks);
}

void RankDevice::self_test(const Job& job, const Model& model, DType dtype, bool fp8_products) {
  ranks_.together([&] {
    if (!own_device_ || device_->info().shares_host_memory) return;
    const std::set used = features_of(job, model, fp8_products);
    std::map<conformance::Remedy, conformance::Failure> mended;
    for (auto failures = failures_of(*device_, model, dtype, used); !failures.empty();
         failures = failures_of(*device_, model, dtype, used)) {
      const conformance::Failure& failure = failures.front();
      if (!apply(failure.remedy, options_)) {
        throw Error(
            "{} failed the self-test, so its results cannot be trusted. {}: {}\n`strata doctor` checks it in "
            "full.{}",
            device_->info().description, failure.name, failure.message,
            failure.name.starts_with("fp8") ? " train.precision: bf16 does without this kernel." : "");
      }
      mended[failure.remedy] = failure;
      own_device_.reset();
      own_device_ = open_cuda_device(options_);
      device_ = own_device_.get();
    }
    for (const auto& [remedy, failure] : mended) {
      ranks_.reporter().notice(fmt::format("A kernel failed the self-test, so the job uses {}. {}: {}",
                                           describe(remedy, options_), failure.name, failure.message));
    }
  });
}

void RankDevice::prepare_kernels(const Model& model, const models::BatchShape& shape, bool trains) {
  std::set<std::string> told;
  const auto prepare = [&](const Op& op) {
    const std::string fallback = device_->prepare(op);
    if (!fallback.empty() && told.insert(fallback).second) ranks_.reporter().notice(fallback);
  };
  ranks_.together(
      [&] { dry_run(model, shape, divide_up(shape.tokens, shape.sequence_length), trains, prepare); });
}

}  // namespace strata::engine
