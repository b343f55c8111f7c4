// What a run leaves for people: TensorBoard's events, the Prometheus file and the report.

#include "engine/watch/dashboards.h"
#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

// A byte at a time, from a table.
uint32_t masked_crc32c(std::string_view bytes) {
  std::array<uint32_t, 256> table = {};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit)
      table[byte] = table[byte] & 1 ? table[byte] >> 1 ^ 0x82f63b78 : table[byte] >> 1;
  }
  uint32_t crc = 0xffffffff;
  for (const char byte : bytes) crc = table[(crc ^ byte) & 0xff] ^ crc >> 8;
  return (~crc >> 15 | ~crc << 17) + 0xa282ead8;
}

// Each event of one start of the run, without its first field, the time.
Words events_in(const fs::path& run, size_t start) {
  const std::string contents = contents_of(run / "tensorboard" / names_in(run / "tensorboard").at(start));
  std::string_view file = contents;
  const auto take = [&](size_t count) {
    const std::string_view bytes = file.substr(0, count);
    uint32_t checksum = 0;
    file.substr(count).copy(reinterpret_cast<char*>(&checksum), 4);
    EXPECT_EQ(checksum, masked_crc32c(bytes));
    file = file.substr(count + 4);
    return bytes;
  };
  std::vector<std::string> events;
  while (!file.empty()) {
    uint64_t length = 0;
    take(8).copy(reinterpret_cast<char*>(&length), 8);
    events.emplace_back(take(length).substr(9));
  }
  return events;
}

// The expected bytes are those of TensorBoard's own event_pb2, and the first checksum is that of its first
// record.
TEST(Dashboards, WriteWhatTensorBoardWrites) {
  using namespace std::string_literals;
  ASSERT_EQ(masked_crc32c("\x18\0\0\0\0\0\0\0"s), 0x224b7fa3U);
  const TemporaryFolder folder;
  RecordingReporter reporter;
  Dashboards(folder.path(), 0, reporter).add({.step = 1, .loss = 2.5});
  Dashboards(folder.path(), 299, reporter).add(300, {.loss = 0, .perplexity = 1});

  ASSERT_EQ(names_in(folder.path() / "tensorboard").size(), 2U);
  EXPECT_TRUE(mentions(events_in(folder.path(), 0).at(2), {"\x0a\x11\x0a\x0atrain/loss\x15\0\0\x20\x40"s}));
  EXPECT_EQ(events_in(folder.path(), 1), (std::vector{"\x1a\x0d"
                                                      "brain.Event:2"s,
                                                      "\x10\xac\x02\x3a\x02\x08\x01"s,
                                                      "\x10\xac\x02\x2a\x2a\x0a\x10\x0a\x09"
                                                      "eval/loss\x15\0\0\0\0\x0a\x16\x0a\x0f"
                                                      "eval/perplexity\x15\0\0\x80\x3f"s}));
}

TEST(Dashboards, KeepAFoldersNameInsideItsLabel) {
  const std::string text =
      to_prometheus_text({.step = StepMetrics{.loss = NAN, .grad_norm = INFINITY}}, "a\"} 1\nb\\\xff");
  EXPECT_TRUE(mentions(text, {"\nstrata_loss{run=\"a\\\"} 1\\nb\\\\\xef\xbf\xbd\"} NaN\n", "} +Inf\n",
                              "# TYPE strata_tokens_total counter\n"}));
}

TEST(Dashboards, KeepTheLastStepThroughAStartThatTakesNone) {
  const TemporaryFolder folder;
  RecordingReporter reporter;
  Dashboards(folder.path(), 0, reporter).add({.step = 7});
  const std::string before = contents_of(folder.path() / "metrics.prom");
  EXPECT_TRUE(mentions(before, {"strata_step_timestamp_seconds{", "\"} 7\n"}));
  Dashboards(folder.path(), 5, reporter).add(5, {.loss = 1});
  EXPECT_EQ(contents_of(folder.path() / "metrics.prom"), before);
}

TEST(Dashboards, GiveUpWithOneNotice) {
  const TemporaryFolder folder;
  folder.write("tensorboard", "a file");
  RecordingReporter reporter;
  Dashboards(folder.path(), 0, reporter).add({.step = 1});
  ASSERT_EQ(reporter.notices.size(), 1U);
  EXPECT_TRUE(mentions(reporter.notices[0], {"tensorboard", "Training goes on"}));
}

TEST_F(Command, FeedsTheDashboardsAndTheReport) {
  const std::string run = "<b onclick='a'>&";
  succeed({"train", "job.yaml", "output=" + run, "--trace"});
  const double loss = column(run + "/metrics.jsonl", "loss").back();
  EXPECT_TRUE(mentions(contents(run + "/metrics.prom"),
                       {fmt::format("{}\"}} {}\n", run, loss), "strata_eval_loss{"}));
  EXPECT_EQ(events_in(folder.path() / run, 0).size(), 2U + 4 + 2);

  EXPECT_EQ(succeed({"report", run}), run + "/report.html\n");
  const std::string page = contents(run + "/report.html");
  EXPECT_TRUE(mentions(
      page, {"A finished run", fmt::format("<dd>{:.4f}</dd>", loss), "<title>weights: ", "Traced step 3",
             "rank 0, compute", "<h1>&#60;b onclick=&#39;a&#39;&#62;&#38;</h1>"}));
  for (const char* part : {"<b ", "<script", "http:", "https:", "nan", "inf"})
    EXPECT_FALSE(mentions(page, {part})) << part;
}

TEST_F(Command, ReportsOnALongRunThatIsGoingOn) {
  folder.write("long/run.json", "{}");
  succeed({"report", "long"});
  EXPECT_TRUE(mentions(contents("long/report.html"), {"An unfinished run", "No finite value", "--trace"}));

  std::string lines;
  for (int step = 1; step <= 20000; ++step)
    lines += fmt::format("{{\"step\": {}, \"loss\": {}, \"lr\": 0, \"grad_norm\": 1e-320}}\n", step,
                         step == 7      ? "null"
                         : step == 9000 ? "80"
                                        : "2");
  folder.write("long/metrics.jsonl", lines + "{\"step\": 200");
  succeed({"report", "long"});
  const std::string page = contents("long/report.html");
  EXPECT_TRUE(mentions(page, {"<dd>20000</dd>", ">80</text>"}));
  EXPECT_FALSE(mentions(page, {"nan"}));
  EXPECT_LT(page.size(), 60000U);

  folder.write("long/metrics.jsonl", "{\"step\": 1}\n{\"step\n");
  EXPECT_TRUE(refuses({"report", "long"}, {"metrics.jsonl:2"}));
  EXPECT_TRUE(refuses({"report", "job.yaml"}, {"no run folder"}));
}

TEST_F(Command, ShowsTheLoadOfEachLayerWithExperts) {
  folder.write("rows.jsonl", R"({"input_ids": [1, 2, 3, 4, 5]})");
  // Weights of zero tie all five experts, so the first two get every token.
  folder.write("mixture.yaml", R"(
output: mixture
model:
  config: {model_type: qwen3_moe, vocab_size: 8, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 2,
           num_attention_heads: 2, num_key_value_heads: 2, num_experts: 5, num_experts_per_tok: 2,
           moe_intermediate_size: 4, initializer_range: 0}
data: {train: rows.jsonl, sequence_length: 8}
train: {steps: 2, global_batch: 1})");
  EXPECT_TRUE(mentions(succeed({"train", "mixture.yaml"}),
                       {"train.router_loss is 0.001", "2 of them with 5 experts"}));
  EXPECT_TRUE(mentions(contents("mixture/job.yaml"), {"router_loss: 0.001"}));
  EXPECT_TRUE(mentions(contents("mixture/metrics.jsonl"), {R"("expert_load":[2.5,2.5])"}));
  EXPECT_NEAR(column("mixture/metrics.jsonl", "router_loss").back(), 2, 1e-6);
  succeed({"report", "mixture"});
  EXPECT_TRUE(mentions(contents("mixture/report.html"), {"Balancing loss", "<dt>2</dt><dd>2.50</dd>"}));
}

TEST_F(Command, TrainsWhatItImportedFromDeepSpeed) {
  folder.write(
      "ds.json",
      R"({"train_batch_size": 2, "optimizer": {"type": "AdamW", "params": {"lr": 0.25}}, "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2}}})");
  const std::string_view rest = kJob.substr(0, kJob.find("\ntrain:") + 1);
  folder.write("moved.yaml", succeed({"import-deepspeed", "ds.json"}) + std::string(rest));
  succeed({"train", "moved.yaml", "train.steps=3"});
  EXPECT_EQ(column("run/metrics.jsonl", "lr"), (std::vector{0.125, 0.25, 0.25}));
}

}  // namespace
}  // namespace strata
