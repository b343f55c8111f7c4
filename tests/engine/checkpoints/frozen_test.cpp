// Checkpoints of runs with adapters or frozen tensors, which hold only what is trained.

#include <fmt/core.h>

#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

using ResumingTuned = Resuming;

TEST_F(ResumingTuned, GoesOnFromEachLevelAndTierWithTheSameBits) {
  set("train.precision: bf16, model.lora.rank: 3");
  start("straight");
  die_after(3, "cut", "checkpoint.memory_every: 1, offload: {parameters: nvme, optimizer: nvme}");
  EXPECT_TRUE(start("cut", "checkpoint.memory_every: 1, train.stop_after: 5").facts.contains("resumed"));
  const std::string local =
      fmt::format("checkpoint: {{local_path: '{}', local_every: 1}}", at("nvme").string());
  die_after(8, "cut", local + ", offload.parameters: host");
  EXPECT_TRUE(
      mentions(start("cut", local + ", offload: {parameters: nvme, gradients: nvme}").facts.at("resumed"),
               {"the local disk"}));
  expect_same_run("cut", "straight");
  for (const checkpoint::SavedTensor& tensor : inspect_checkpoint(at("cut")).manifest.tensors)
    EXPECT_TRUE(mentions(tensor.name, {".lora_"}));

  export_to("merged", "cut");
  export_to("adapter", "cut", ExportRequest::Format::peft);
  EXPECT_EQ(bytes_of("merged/model.safetensors"), bytes_of("straight/model/model.safetensors"));
  for (const fs::path name : {"adapter/adapter_model.safetensors", "adapter/adapter_config.json"})
    EXPECT_EQ(bytes_of(name), bytes_of("straight" / name));
}

TEST_F(ResumingTuned, DrawsFrozenRandomWeightsAgain) {
  set("model: {config: tests/references/qwen3/model/config.json, freeze: ['*.0', '*.k_proj']}, seed: 5, "
      "data.shuffle: false");
  start("straight");
  start("cut", "train.stop_after: 4");
  EXPECT_TRUE(refuses("cut", "seed: 6", {"another job", "seed 5"}));
  start("cut");
  expect_same_run("cut", "straight");
  export_to("out", "cut");
  EXPECT_EQ(bytes_of("out/model.safetensors"), bytes_of("straight/model/model.safetensors"));
  EXPECT_TRUE(refused([&] { export_to("none", "cut", ExportRequest::Format::peft); }, {"LoRA run"}));
}

TEST_F(ResumingTuned, StartsAnotherRunAsAPlainModel) {
  const double loss = start("first", "model.lora: true").evaluations.at(10).loss;
  job.model.from = at("first");
  EXPECT_NEAR(start("second", "model.freeze: '*.ln_f'").evaluations.at(0).loss, loss, 1e-5 * loss);
  export_to("out", "second");
  EXPECT_EQ(bytes_of("out/model.safetensors"), bytes_of("second/model/model.safetensors"));
}

TEST_F(ResumingTuned, RefusesAnotherBaseOrTuning) {
  fs::copy(job.model.from, at("base"));
  job.model.from = at("base");
  start("lora", "model.lora.rank: 2, train.stop_after: 2");
  EXPECT_TRUE(refuses("lora", "model.lora: {rank: 2, alpha: 1}", {"alpha 4", "alpha 1"}));
  EXPECT_TRUE(refuses("lora", "model.lora.rank: 3", {"lora_", "shape"}));
  EXPECT_TRUE(refuses("lora", "model.lora: {rank: 2, targets: c_fc}", {"lora_"}));
  EXPECT_TRUE(refuses("lora", "", {"lora_", "model.lora", "output="}));
  start("part", "model.freeze: '*.wpe', train.stop_after: 2");
  EXPECT_TRUE(refuses("part", "", {"wpe", "model.freeze", "output="}));
  start("whole", "train.stop_after: 2");
  EXPECT_TRUE(
      refuses("whole", "model.freeze: '*.wpe', checkpoint.allow_changes: [model]", {"wpe", "freezes"}));

  fs::copy_file("tests/references/gpt2/final/model.safetensors", at("base/model.safetensors"),
                fs::copy_options::overwrite_existing);
  EXPECT_TRUE(refuses("lora", "model.lora.rank: 2", {"another job"}));
  EXPECT_TRUE(refused([&] { export_to("out", "lora"); }, {"frozen tensors", "have changed"}));
  fs::remove_all(at("base"));
  EXPECT_TRUE(refused([&] { export_to("out", "lora"); }, {"frozen tensors", "base"}));
  export_to("out", "lora", ExportRequest::Format::peft);
}

}  // namespace
}  // namespace strata
