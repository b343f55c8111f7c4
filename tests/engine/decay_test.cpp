// optimizer.no_decay. After one step, a tensor has the bits that it gets when all are decayed, or when none
// is. tuning_test.cpp holds ten steps to PyTorch.

#include <fnmatch.h>

#include "models/files/adapter.h"
#include "tests/engine/runs.h"

namespace strata {
namespace {

struct DecayCase {
  std::string name, model, keys, no_decay;
  Words spared;  // patterns of the exported names
};

void PrintTo(const DecayCase& each, std::ostream* out) {
  *out << each.name;
}

class NoDecay : public testing::TestWithParam<DecayCase> {};

TEST_P(NoDecay, SparesOnlyTheTensorsThatItNames) {
  const DecayCase& each = GetParam();
  const Job job =
      with(reference_job(each.model),
           "train.steps: 1, checkpoint.every: 0, optimizer: {lr: 0.1, warmup_steps: 0}, " + each.keys);
  const auto weights_with = [&](const std::string& keys) {
    const TemporaryFolder folder;
    Job own = with(job, keys);
    own.output = folder.path() / "run";
    Outcome outcome;
    train(own, {.hub = {.offline = true}, .cache_folder = folder.path() / "cache"}, outcome);
    return read_weights(own.model.lora ? open_adapter(own.output / "adapter").files
                                       : open_weight_files(own.output / "model", outcome));
  };
  const Weights none = weights_with("optimizer.weight_decay: 0"),
                all = weights_with("optimizer.weight_decay: 1");
  Words unmatched = each.spared;
  int decayed = 0;
  for (const auto& [name, values] :
       weights_with("optimizer: {weight_decay: 1, no_decay: " + each.no_decay + "}")) {
    const auto matches = [&](const std::string& pattern) {
      return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    };
    const bool is_spared = std::ranges::any_of(each.spared, matches);
    EXPECT_TRUE(values == (is_spared ? none : all).at(name)) << name;
    if (none.at(name) == all.at(name)) continue;
    std::erase_if(unmatched, matches);
    decayed += is_spared ? 0 : 1;
  }
  EXPECT_EQ(unmatched, Words());
  EXPECT_GT(decayed, 0);
}

const std::string kStacked = "['*.q_proj', '*.1.self_attn.v_proj.weight', '*.up_proj']";
const Words kStackedNames = {"*.q_proj.*", "*.1.self_attn.v_proj.*", "*.up_proj.*"};

// The sizes of these matrices are no multiples of a block of 8-bit moments.
const DecayCase kDecayCases[] = {
    {"Bf16State", "qwen2", "train.precision: bf16, optimizer.state: bf16", kStacked, kStackedNames},
    {"Int8State", "qwen2", "optimizer.state: int8", kStacked, kStackedNames},
    {"Int8StateOnTheHost", "qwen2", "optimizer.state: int8, offload: {optimizer: nvme, host_updates: 0.5}",
     kStacked, kStackedNames},
    {"TiedTable", "gpt2", "seed: 0", "'*.wte'", {"*wte.weight"}},
    {"Experts", "qwen3_moe", "seed: 0", "'*.experts.down_proj'", {"*.experts.*down_proj*"}},
    {"Adapters",
     "qwen2",
     "model.lora: {rank: 3}, optimizer.state: int8",
     "['*.k_proj', '*.down_proj.lora_A']",
     {"*.k_proj.lora_A.*", "*.down_proj.lora_A.*"}},
};

INSTANTIATE_TEST_SUITE_P(Cases, NoDecay, testing::ValuesIn(kDecayCases),
                         [](const auto& info) { return info.param.name; });

TEST(NoDecayPatterns, MustMatchATensor) {
  const auto refuses = [](const std::string& pattern, Phrases parts) {
    return refused([&] { run(with(reference_job("gpt2"), "optimizer.no_decay: " + pattern)); }, parts);
  };
  EXPECT_TRUE(
      refuses("['*.wte', embeddings]", {"optimizer.no_decay", "'embeddings'", "transformer.wte.weight"}));
  EXPECT_TRUE(refuses("lm_head", {"optimizer.no_decay", "head is its embedding", "transformer.wte.weight"}));
}

}  // namespace
}  // namespace strata
