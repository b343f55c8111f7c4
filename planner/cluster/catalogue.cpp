#include "planner/cluster/catalogue.h"

#include <fmt/core.h>

#include "core/text.h"

namespace strata::planner {
namespace {

// The parts of a data sheet's figures that training sustains.
struct Sustained {
  double products, attention, memory;
};

struct Family {
  Sustained strata, published;
};

// Strata's on Hopper follow from the times of its kernels in docs/gpu.md, and the published ones of the first
// two from benchmarks/published_runs.py. The others are guesses, with the share of memory's rate that Strata
// reaches on Hopper.
constexpr Family kHopper = {{0.80, 0.36, 0.77}, {0.61, 0.27, 0.45}};
constexpr Family kA100 = {{0.82, 0.52, 0.77}, {0.78, 0.42, 0.55}};
// A power limit holds these far below their peak.
constexpr Family kLowPower = {{0.6, 0.32, 0.77}, {0.55, 0.28, 0.55}};
// These boost above the data sheet's clock.
constexpr Family kOther = {{0.95, 0.7, 0.77}, {0.78, 0.42, 0.55}};
constexpr double kSustainedOfLink = 0.8;

// Each direction of 16 lanes, in GB/s. Cards that reach each other directly over PCIe get half.
constexpr double kPcie3 = 15.75, kPcie4 = 31.5, kPcie5 = 63;

struct Entry {
  std::string_view name, alias;
  double gib;
  double fp8, bf16, fp32;     // dense TFLOP/s, summed in fp32; fp32 is without tensor cores
  double memory, pcie, link;  // GB/s, and links in each direction
  Family sustained;
  bool is_too_old = false;
};

// Sources, all of which quote the makers' data sheets:
//   [1] github.com/stas00/ml-engineering, compute/accelerator/README.md
//   [2] github.com/karpathy/llm.c, llmc/mfu.h
//   [3] github.com/winston-zhang-orz/gpu-specs, specs.md
//   [4] llmbook.apartsin.com, appendix G.1
//   [5] baseten.co/blog/nvidia-a10-vs-a10g-for-ml-model-inference
//   [6] waredb.com/processor/nvidia-geforce-rtx-4090
//   [7] codesota.com/hardware/rtx-5090 and spheron.network/blog/nvidia-rtx-5090-specs
//   [8] github.com/xiaozheyao/triteia, triteia/python/configs/gpus/specs.py
//   [9] glennklockwood.com/garden/processors/B200 and hmc-tech.com/gpu/nvidia-b200-vs-nvidia-gb200
//   [10] hmc-tech.com/gpu/nvidia-rtx-pro-6000-blackwell-vs-amd-radeon-pro-duo-polaris and gpu.name
// The memory of the B200, the RTX PRO 6000 and the RTX 4090 is the total that CUDA reports, in public logs of
// llama.cpp: 182,624, 97,247 and 24,080 MiB. nvidia-smi shows more, as it counts what the driver keeps.
// docs/planner.md lists the figures that none of them confirms.
// clang-format off
constexpr Entry kEntries[] = {
    // name        alias     GiB   fp8    bf16   fp32  memory  host    link
    {"H100-80GB",  "H100",   79.6, 1979,  989,   67,   3350,   kPcie5, 450, kHopper},    // SXM [1, 4]
    {"H100-PCIe",  "",       79.6, 1513,  756,   51,   2000,   kPcie5, 32,  kLowPower},  // [1, 2]
    {"H200-141GB", "H200",   140,  1979,  989,   67,   4800,   kPcie5, 450, kHopper},    // SXM [1, 4]
    {"GH200-96GB", "GH200",  95,   1979,  989,   67,   4000,   450,    450, kHopper},    // [1]
    {"B200",       "",       178.344, 4500,  2250, 75, 8000,   kPcie5, 900, kHopper},    // SXM [9]
    {"A100-80GB",  "",       80,   0,     312,   19.5, 2039,   kPcie4, 300, kA100},      // SXM [1, 4]
    {"A100-40GB",  "",       40,   0,     312,   19.5, 1555,   kPcie4, 300, kA100},      // SXM [1, 3]
    {"L40S",       "",       45,   733,   362,   91.6, 864,    kPcie4, 16,  kLowPower},  // [1, 3, 4]
    {"L4",         "",       22.5, 242,   121,   30.3, 300,    kPcie4, 0,   kLowPower},  // [3]
    {"A10G",       "",       22.5, 0,     70,    35,   600,    kPcie4, 0,   kOther},     // [5]
    {"RTX-PRO-6000", "RTX-PRO-6000-Blackwell", 94.968, 1007.6, 503.8, 126, 1792, kPcie5, 32, kA100},  // Workstation [10]
    {"RTX-A6000",  "A6000",  48,   0,     154.8, 38.7, 768,    kPcie4, 16,  kOther},
    {"RTX-5090",   "",       31.8, 419,   209.5, 105,  1792,   kPcie5, 0,   kOther},     // [7]
    {"RTX-4090",   "",       23.516, 330.3, 165.2, 82.6, 1008,   kPcie4, 0,   kOther},     // [2, 6]
    {"RTX-3090",   "",       24,   0,     71,    35.6, 936,    kPcie4, 0,   kOther},     // [2, 8]
    {"Titan-RTX",  "",       24,   0,     0,     16.3, 672,    kPcie3, 0,   kOther, true},
    {"RTX-2080-Ti", "",      11,   0,     0,     13.4, 616,    kPcie3, 0,   kOther, true},
    {"RTX-2080",   "",       8,    0,     0,     10.1, 448,    kPcie3, 0,   kOther, true},
};
// clang-format on

std::string plain(std::string_view name) {
  std::string letters = to_lower(name);
  std::erase_if(letters, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  for (const std::string_view maker : {"nvidia", "geforce"}) {
    if (letters.starts_with(maker)) letters.erase(0, maker.size());
  }
  return letters;
}

Card card_of(const Entry& entry, Trainer trainer) {
  const Sustained& part = trainer == Trainer::strata ? entry.sustained.strata : entry.sustained.published;
  const auto arithmetic = [&](double teraflops) {
    return Card::Arithmetic{1e12 * teraflops * part.products, 1e12 * teraflops * part.attention};
  };
  return {.name = std::string(entry.name),
          .memory_bytes = static_cast<int64_t>(entry.gib * 1024) << 20,
          .bf16 = arithmetic(entry.bf16),
          .fp32 = arithmetic(entry.fp32),
          .fp8 = arithmetic(entry.fp8).products * kSustainedOfFp8,
          .peak_ratio = 1 / part.products,
          .memory_rate = 1e9 * entry.memory * part.memory,
          .pcie_rate = 1e9 * entry.pcie * kSustainedOfLink,
          .link_rate = 1e9 * entry.link * kSustainedOfLink,
          .is_too_old = entry.is_too_old && trainer == Trainer::strata};
}

}  // namespace

std::optional<Card> find_card(std::string_view name, Trainer trainer) {
  const std::string wanted = plain(name);
  for (const Entry& entry : kEntries) {
    if (!wanted.empty() && (wanted == plain(entry.name) || wanted == plain(entry.alias)))
      return card_of(entry, trainer);
  }
  return {};
}

std::string suggest_card(std::string_view name) {
  const std::string typed = plain(name);
  std::vector<std::string_view> all, related, misspelt;
  for (const Entry& entry : kEntries) {
    all.push_back(entry.name);
    const std::string known = plain(entry.name), family = plain(entry.name.substr(0, entry.name.find('-')));
    if ((typed.size() > 1 && known.find(typed) != std::string::npos) ||
        (family != "rtx" && typed.starts_with(family)))
      related.emplace_back(entry.name);
    if (!nearest_word(typed, {known}).empty()) misspelt.emplace_back(entry.name);
  }
  if (related.empty() && misspelt.empty()) return fmt::format("Use {}.", list_of(all));
  return fmt::format("Did you mean {}?", list_of(related.empty() ? misspelt : related));
}

}  // namespace strata::planner
