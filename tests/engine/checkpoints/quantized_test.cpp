// Runs whose frozen weights are quantized. tuning_test.cpp holds them to PEFT.

#include "engine/folder/events.h"
#include "models/files/adapter.h"
#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

class Quantized : public Resuming {
 protected:
  Quantized() { set("model: {lora.rank: 3, quantize: nf4}"); }

  double loss_of(const std::string& keys) {
    Reporter reporter;
    return evaluate(with(job, keys), environment(), reporter).loss;
  }
  std::string path_of(const fs::path& name) const { return "'" + at(name).string() + "'"; }
};

// With a rate of 0 the merged model is the base as the run decodes it.
TEST_F(Quantized, EveryKindOfBlockTrainsAsItsDecodedWeightsDo) {
  for (const std::string family :
       {"gpt2", "qwen2", "gemma4", "lfm2", "phi3", "qwen3_next", "gpt_oss", "deepseek_v3"}) {
    SCOPED_TRACE(family);
    job = with(reference_job(family),
               "model.lora: {rank: 3, train_tokens: none}, train: {steps: 2, router_bias_rate: auto}");
    if (family == "qwen2" || family == "gpt_oss") set("train.precision: bf16");
    const Start packed = start(family, "model.quantize: nf4");
    EXPECT_TRUE(mentions(packed.facts.at("model"), {"in NF4"}));
    const Weights decoded = start(family + "-base", "model.quantize: nf4, optimizer.lr: 0").weights;
    for (const auto& [name, values] : read_weights(job.model.from)) {
      if (!decoded.contains(name)) continue;
      const bool stays = name.find("norm") != std::string::npos || name.ends_with("embed_tokens.weight");
      if (!stays && !name.ends_with("_proj.weight")) continue;
      EXPECT_EQ(values == decoded.at(name), stays) << name;
    }
    job.model.from = at(family + "-base") / "model";
    expect_same_bits(packed, start(family + "-plain"));
  }
}

TEST_F(Quantized, GoesOnFromAnyTierAndExportsWhatTheRunDid) {
  start("straight");
  die_after(3, "cut", "checkpoint.every: 1, offload.parameters: nvme");
  EXPECT_TRUE(refuses("cut", "model.quantize: none", {"another job", "NF4"}));
  EXPECT_TRUE(start("cut", "offload.parameters: host").facts.contains("resumed"));
  expect_same_run("cut", "straight");
  for (const checkpoint::SavedTensor& tensor : inspect_checkpoint(at("cut")).manifest.tensors)
    EXPECT_TRUE(mentions(tensor.name, {".lora_"}));

  export_to("merged", "cut");
  export_to("adapter", "cut", ExportRequest::Format::peft);
  EXPECT_EQ(bytes_of("merged/model.safetensors"), bytes_of("straight/model/model.safetensors"));
  EXPECT_EQ(bytes_of(fs::path("adapter") / kAdapterBaseName),
            bytes_of(fs::path("straight/adapter") / kAdapterBaseName));
}

TEST_F(Quantized, ItsResultsScoreWhatTheRunPrintedWithoutTheKey) {
  const double loss = start("run").evaluations.at(10).loss;
  job.model.quantize.reset();
  const std::string adapter = "model.lora.from: " + path_of("run/adapter");
  EXPECT_EQ(loss_of(adapter), loss);
  EXPECT_GT(std::abs(loss_of(adapter + ", model.quantize: none") - loss), 1e-3 * loss);
  for (const char* merged : {"run/model", "run/checkpoints/step-00000010"})
    EXPECT_NEAR(loss_of("model.lora: off, model.from: " + path_of(merged)), loss, 1e-5 * loss);
}

TEST_F(Quantized, WhatWasTrainedFromThemIsNotQuantizedAgain) {
  set("train.steps: 2, optimizer.lr: 1e-3");
  start("run");
  for (const char* merged : {"run/model", "run/checkpoints/step-00000002"}) {
    const std::string from = "model.from: " + path_of(merged);
    EXPECT_TRUE(refused([&] { loss_of(from); }, {"model.quantize=none", "model.lora.from"}));
    EXPECT_TRUE(refuses("second", from, {"model.quantize=none", "model.lora.from"}));
  }
}

TEST_F(Quantized, AModelThatIsOnlyRunScoresAsItsDecodedWeightsDo) {
  for (const std::string name : {"nf4_llama", "mxfp4_gpt_oss", "fp8_deepseek_v3"}) {
    SCOPED_TRACE(name);
    job = reference_job("quantized/" + name);
    job.data.eval = job.data.train;
    EXPECT_EQ(loss_of("model.quantize: auto"), loss_of("model.quantize: none"));
    start(name,
          "model: {lora: {rank: 1, train_tokens: none}, quantize: nf4}, train.steps: 1, optimizer.lr: 0");
    EXPECT_EQ(loss_of("model.quantize: nf4"), loss_of("model.from: " + path_of(name + "/model")));
  }
}

TEST_F(Quantized, AStoredFolderGoesOnAndExportsWhatTheRunDid) {
  job = with(reference_job("quantized/mxfp4_gpt_oss"), "model.lora.rank: 3, train.steps: 3");
  start("straight");
  start("cut", "train.stop_after: 2, offload.parameters: nvme");
  start("cut");
  expect_same_run("cut", "straight");
  export_to("merged", "cut");
  EXPECT_EQ(bytes_of("merged/model.safetensors"), bytes_of("straight/model/model.safetensors"));
}

TEST_F(Quantized, ABaseThatIsRemovedIsNotExpandedIntoTheRun) {
  job = with(reference_job("quantized/mxfp4_gpt_oss"), "model.lora.rank: 3, train.steps: 2");
  const Start straight = start("straight");
  fs::copy(job.model.from, at("base"));
  job.model.from = at("base");
  expect_same_bits(start("run", "", [&](int64_t /*step*/) { fs::remove_all(at("base")); }), straight);
  EXPECT_FALSE(fs::exists(at("run/base")));
}

TEST_F(Quantized, ASkippedStepDoesNotBlameThem) {
  job = with(reference_job("quantized/nf4_llama"), "model.lora.rank: 3, train.steps: 3, optimizer.lr: 1e30");
  EXPECT_THROW(start("run"), Error);
  const std::string cause = EventLog(at("run")).read().at(1).text("cause");
  EXPECT_TRUE(mentions(cause, {"is skipped"}));
  EXPECT_EQ(cause.find("_proj.weight"), std::string::npos) << cause;
}

TEST_F(Quantized, OnlyFrozenMatricesAre) {
  set("model.lora: off");
  EXPECT_TRUE(refuses("all", "", {"model.quantize", "model.lora"}));
  EXPECT_TRUE(refuses("table", "model.freeze: '*.wpe'", {"model.quantize", "model.lora"}));
  const Weights source = start("plain", "model.quantize: none, optimizer.lr: 0").weights;
  const Weights exported = start("some", "model.freeze: '*.0.mlp', optimizer.lr: 0").weights;
  for (const auto& [name, values] : exported) {
    const bool is_quantized = name.find(".0.mlp.") != std::string::npos && name.ends_with(".weight");
    EXPECT_EQ(values != source.at(name), is_quantized) << name;
  }
}

TEST_F(Quantized, Fp8ProductsDoNotTakeThem) {
  EXPECT_TRUE(refuses("run", "train.precision: fp8", {"train.precision", "model.quantize", "c_attn"}));
}

TEST_F(Quantized, AFolderThatIsTrainedInFullIsExpandedFirst) {
  job = with(reference_job("quantized/nf4_llama"), "train.steps: 2");
  const Start whole = start("whole");
  EXPECT_EQ(whole.facts.at("model").find("NF4"), std::string::npos);
  start("decoded", "optimizer.lr: 0");
  job.model.from = at("decoded/model");
  expect_same_bits(whole, start("plain"));
}

TEST_F(Quantized, ABaseThatIsOverwrittenCostsOnlyTheMergedModel) {
  const fs::path original = fs::path(job.model.from) / "model.safetensors";
  fs::copy(job.model.from, at("base"));
  job.model.from = at("base");
  const auto put = [&](const fs::path& file) {
    fs::copy_file(file, at("base/model.safetensors"), fs::copy_options::overwrite_existing);
  };
  start("straight");
  EXPECT_THROW(
      start("run", "", [&](int64_t /*step*/) { put("tests/references/gpt2/final/model.safetensors"); }),
      Error);
  EXPECT_EQ(bytes_of("run/adapter/adapter_model.safetensors"),
            bytes_of("straight/adapter/adapter_model.safetensors"));
  EXPECT_FALSE(fs::exists(at("run/model")));
  put(original);
  export_to("merged", "run");
  EXPECT_EQ(bytes_of("merged/model.safetensors"), bytes_of("straight/model/model.safetensors"));
}

}  // namespace
}  // namespace strata
