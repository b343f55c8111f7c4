#include "launcher/import_deepspeed.h"
#include "launcher/job_file.h"
#include "tests/support.h"

namespace strata {
namespace {

class DeepSpeed : public testing::Test {
 protected:
  std::string import(std::string_view config) const {
    return import_deepspeed(folder.write("ds.json", config));
  }

  // The job that a user gets from the printed keys.
  Job job_of(const std::string& yaml) const { return read_job(folder.write("job.yaml", yaml)); }

  TemporaryFolder folder;
};

TEST_F(DeepSpeed, CarriesAFullConfigOver) {
  const std::string yaml = import(R"({
    "train_batch_size": 1.28e2, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 8,
    "gradient_clipping": 0.5, "fp16": {"enabled": true, "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.8, 0.99], "weight_decay": 0.01}},
    "scheduler": {"type": "WarmupDecayLR",
                  "params": {"warmup_max_lr": 2e-4, "warmup_min_lr": 1e-6, "warmup_num_steps": 50, "total_num_steps": 900}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e8, "zero_quantized_weights": true,
                          "offload_optimizer": {"device": "nvme", "nvme_path": "/fast disk"},
                          "offload_param": {"device": "cpu", "pin_memory": true}}})");
  const Job job = job_of(yaml);
  EXPECT_EQ(job.train.global_batch, 128);
  EXPECT_EQ(job.train.micro_batch, 4);
  EXPECT_EQ(job.train.steps, 900);
  EXPECT_EQ(job.train.precision, DType::bf16);
  EXPECT_EQ(job.optimizer.lr, 2e-4);
  EXPECT_EQ(job.optimizer.min_lr, 1e-6);
  EXPECT_EQ(job.optimizer.betas[1], 0.99);
  EXPECT_EQ(job.optimizer.weight_decay, 0.01);
  EXPECT_EQ(job.optimizer.clip_norm, 0.5);
  EXPECT_EQ(job.optimizer.schedule, RateSchedule::linear);
  EXPECT_EQ(job.optimizer.warmup_steps, 50);
  EXPECT_EQ(job.parallel.zero, 3);
  EXPECT_TRUE(mentions(to_yaml(job), {"optimizer: nvme", "parameters: host", "/fast disk"}));
  EXPECT_TRUE(mentions(yaml, {"fp16 becomes bf16", "replaces the optimizer's 0.001", "logarithmic",
                              "# No equivalent:\n#   zero_optimization.zero_quantized_weights: true\n\n",
                              "#   zero_optimization.reduce_bucket_size\n"}));
}

TEST_F(DeepSpeed, CountsRowsInEveryFormOfBatch) {
  for (const char* config : {R"({"train_batch_size": 64})", R"({"train_batch_size": "auto"})",
                             R"({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4})"})
    EXPECT_FALSE(job_of(import(config)).data.packing) << config;
}

TEST_F(DeepSpeed, KeepsDeepSpeedsDefaults) {
  const std::string yaml = import(R"({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3,
    "optimizer": {"type": "Adam"}, "scheduler": {"type": "WarmupCosineLR"}, "zero_optimization": {"cpu_offload": true}})");
  const Job job = job_of(yaml);
  EXPECT_EQ(job.optimizer.lr, 1e-3);
  EXPECT_EQ(job.optimizer.min_lr, 1e-7);
  EXPECT_EQ(job.optimizer.betas[1], 0.999);
  EXPECT_EQ(job.optimizer.weight_decay, 0);
  EXPECT_EQ(job.optimizer.warmup_steps, 1000);
  EXPECT_EQ(job.train.precision, DType::f32);
  EXPECT_EQ(job.parallel.zero, 0);
  EXPECT_TRUE(mentions(yaml, {"optimizer: host", "train.global_batch: 6 times", "one of train.steps"}));
}

TEST_F(DeepSpeed, ListsWhatAutoLeavesToTheScript) {
  const std::string yaml = import(R"({"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto", "gradient_clipping": "auto", "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2, "stage3_prefetch_bucket_size": "auto"}})");
  EXPECT_EQ(to_yaml(job_of(yaml)), to_yaml(job_of("{data: {packing: false}, parallel: {zero: 2}}")));
  EXPECT_TRUE(mentions(yaml, {"train.global_batch, which was \"auto\"", "optimizer.clip_norm, which",
                              "no optimizer", "no scheduler"}));
  EXPECT_FALSE(mentions(yaml, {"No equivalent"}));
}

TEST_F(DeepSpeed, CarriesNothingOfAnotherOptimizer) {
  const std::string yaml =
      import(R"({"optimizer": {"type": "Lion", "params": {"lr": 0.5}}, "a\nseed: 5": "\nseed: 6"})");
  EXPECT_EQ(job_of(yaml).optimizer.lr, Job().optimizer.lr);
  EXPECT_EQ(job_of(yaml).seed, 0);
  EXPECT_TRUE(mentions(yaml, {"optimizer.type: \"Lion\"", "optimizer.params.lr: 0.5"}));
}

TEST_F(DeepSpeed, CarriesTheFormatOfGradientsOver) {
  const std::pair<const char*, Transport> cases[] = {
      {R"({"communication_data_type": null})", Transport::fp32},
      {R"({"communication_data_type": "fp32"})", Transport::fp32},
      {R"({"communication_data_type": "FP16"})", Transport::bf16},
      {R"({"communication_data_type": "bf16", "zero_optimization": {"zero_quantized_gradients": true}})",
       Transport::int8}};
  for (const auto& [config, transport] : cases) {
    EXPECT_EQ(job_of(import(config)).parallel.transport, transport) << config;
    EXPECT_EQ(import(config).find("No equivalent"), std::string::npos) << config;
  }
  EXPECT_TRUE(refused([&] { import(R"({"communication_data_type": "fp8"})"); }, {"communication_data_type"}));
}

TEST_F(DeepSpeed, ReadsRareForms) {
  const std::string yaml = import(R"({"zero_optimization": true, "tensor_parallel": {"autotp_size": 0},
    "bf16": {"enabled": true, "bf16_master_weights_and_grads": true, "bf16_optimizer_states": true},
    "fp16": {"min_loss_scale": 1, "fp16_master_weights_and_grads": true}, "Schedular": {"type": "WarmupLR"}})");
  EXPECT_EQ(to_yaml(job_of(yaml)), to_yaml(job_of("{data: {packing: false}, parallel: {zero: 1}, "
                                                  "train: {precision: bf16}, optimizer: {state: bf16}}")));
  EXPECT_TRUE(mentions(yaml, {"# No equivalent:\n#   Schedular.type: \"WarmupLR\" (did you mean scheduler?)\n"
                              "#   fp16.fp16_master_weights_and_grads: true\n\n",
                              "set optimizer.clip_norm: 0"}));
}

TEST_F(DeepSpeed, ReadsFilesAsPeopleSaveThem) {
  const std::string plain = R"({"train_batch_size": 8, "x": "//#,}"})";
  const std::string clean = import(plain);
  EXPECT_TRUE(mentions(clean, {"global_batch: 8", "//#,}"}));
  EXPECT_EQ(import(to_utf16({plain.begin(), plain.end()})), clean);
  EXPECT_EQ(
      import(
          "\xef\xbb\xbf{ // \"why\r\n\t\"train_batch_size\": 8, # so\r\n/* a, */ \"x\": \"//#,}\",\r\n}\r\n"),
      clean);
}

TEST_F(DeepSpeed, RefusesBadFilesAndValues) {
  const auto refuses = [&](std::string_view config, std::string_view part) {
    return refused([&] { import(config); }, {"ds.json", part});
  };
  EXPECT_TRUE(refuses("[]", "JSON object"));
  EXPECT_TRUE(refuses(R"({"bf16": true})", "bf16 is 'true'"));
  EXPECT_TRUE(refuses("{\n\"a\": 1 \"b\": 2}", "2"));
  EXPECT_TRUE(refuses(R"({"seed": 1, "seed": 2})", "seed"));
  EXPECT_TRUE(refuses(R"({"train_batch_size": -4})", "train_batch_size is '-4'"));
  EXPECT_TRUE(refuses(R"({"train_batch_size": 2, "train_micro_batch_size_per_gpu": 4})", "more than"));
  EXPECT_TRUE(refuses(R"({"zero_optimization": {"stage": 4}})", "zero_optimization.stage"));
  EXPECT_TRUE(
      refuses(R"({"zero_optimization": {"offload_param": {"device": "disk"}}})", "none, cpu or nvme"));
  EXPECT_TRUE(refuses(R"({"bf16": {"enabled": true}, "fp16": {"enabled": true}})", "both"));
}

}  // namespace
}  // namespace strata
