// What `strata plan` and the start of `strata train` take, promise and overwrite.

#include <sys/resource.h>

#include <regex>

#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

constexpr int64_t kGibibyte = int64_t{1} << 30;

class Plans : public Command {
 protected:
  Plans() {
    folder.write("cpu.yaml",
                 "nodes: [{host_memory: 4GiB, gpu: {threads: 1, fp32: 1GFLOPS, memory_bandwidth: 10GB/s}}]");
    folder.write(
        "large.yaml",
        "model: {config: {model_type: llama, vocab_size: 32000, hidden_size: 2048, intermediate_size: 5632,\n"
        "  num_hidden_layers: 22, num_attention_heads: 32, num_key_value_heads: 4}}\n"
        "data: {sequence_length: 2048}\ntrain: {global_batch: 64}\n");
  }

  // With a cap, so that a command which runs away fails before the machine does. Sanitizers map far more.
  Outcome run_capped(const Words& arguments) const {
    Process::Options capped = options(arguments);
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    capped.arguments.insert(capped.arguments.begin(),
                            {"/bin/sh", "-c", "ulimit -v 3000000; exec \"$@\"", "sh"});
#endif
    return Process(capped).wait();
  }

  static int64_t peak_of_commands() {
    rusage usage{};
    ::getrusage(RUSAGE_CHILDREN, &usage);
    return int64_t{usage.ru_maxrss} << 10;
  }

  static Json best_of(const std::string& out) {
    return Json::parse(out, "plans").find("plans")->array()->at(0);
  }
};

TEST_F(Plans, TwoDifferentCardsTakeUnderOneGiB) {
  folder.write("two.yaml", "nodes: [{gpu: [RTX-4090, RTX-A6000], host_memory: 128GiB}]");
  const Outcome outcome = run_capped({"plan", "large.yaml", "--cluster", "two.yaml", "--json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(best_of(outcome.out).find("ranks")->array()->size(), 2U);
  EXPECT_LT(peak_of_commands(), kGibibyte);
}

// Trained, this job has a peak of 0.52 GiB.
TEST_F(Plans, ManyMicroBatchesAreRefusedWithWhatTheyNeed) {
  for (const char* tier : {"offload.optimizer=auto", "offload.optimizer=nvme"}) {
    const Outcome outcome =
        run_capped({"train", "job.yaml", "model.config.num_hidden_layers=12", "train.micro_batch=1",
                    "train.global_batch=4096", "memory.host=300MiB", tier});
    ASSERT_EQ(outcome.status, 2) << outcome.err;
    std::smatch needed;
    ASSERT_TRUE(std::regex_search(outcome.err, needed, std::regex(R"(host: .*\((\d+) bytes\) needed)")))
        << outcome.err;
    EXPECT_NEAR(std::stod(needed[1]) / kGibibyte, 0.52, 0.08) << tier;
  }
}

TEST_F(Plans, ReplaceOnlyTheirOwnUneditedFiles) {
  const auto plan = [](const char* option, const char* file, const char* key = "seed=1") {
    return Words{"plan", "job.yaml", key, "--cluster", "cpu.yaml", option, file};
  };
  folder.write("mine", kJob);
  fs::create_symlink("mine", at("link"));
  for (const Words& words : {plan("--out", "mine"), plan("--trace", "mine"), plan("--out", "link"),
                             Words{"profile", "device=cpu", "--out", "mine"}})
    EXPECT_TRUE(refuses(words, {words[words.size() - 2], words.back()}));
  EXPECT_EQ(contents("mine"), kJob);

  for (const char* key : {"seed=1", "seed=77"}) {
    succeed(plan("--out", "planned", key));
    succeed(plan("--trace", "trace", key));
  }
  EXPECT_TRUE(mentions(contents("planned"), {"seed: 77"}));
  EXPECT_FALSE(Json::parse(contents("trace"), "trace").find("traceEvents")->array()->empty());
  EXPECT_TRUE(refuses(plan("--out", "trace"), {"--out"}));
  EXPECT_TRUE(refuses({"profile", "device=cpu", "--out", "planned"}, {"--out"}));
  folder.write("planned", contents("planned") + "# a note\n");
  EXPECT_TRUE(refuses(plan("--out", "planned"), {"--out"}));
}

int64_t bytes_under(const fs::path& path) {
  int64_t bytes = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path))
    bytes += entry.is_regular_file() ? static_cast<int64_t>(entry.file_size()) : 0;
  return bytes;
}

// A run ends with `keep` checkpoints, and held one more while it saved the last.
TEST_F(Plans, DiskFigureIsWhatARunTakes) {
  const Words keys = {"model.config.hidden_size=256", "model.config.intermediate_size=1024",
                      "checkpoint.every=1", "checkpoint.keep=2", "offload.optimizer=nvme"};
  const auto with_disk = [&](std::string_view size) {
    folder.write("disk.yaml",
                 fmt::format("nodes: [{{host_memory: 4GiB, nvme: {{read: 1GB/s, write: 1GB/s, size: {}}},"
                             "gpu: {{threads: 1, fp32: 1GFLOPS, memory_bandwidth: 10GB/s}}}}]",
                             size));
    return Words{"plan", "job.yaml", "--cluster", "disk.yaml", "--json"} + keys;
  };
  EXPECT_TRUE(refuses(with_disk("32MiB"), {"nvme:", "32.0 MiB", "checkpoints"}));
  const Json best = best_of(succeed(with_disk("1GiB")));

  succeed(Words{"train", "job.yaml"} + keys);
  const int64_t taken = bytes_under(at("run")) + bytes_under(at("run/checkpoints/step-00000004"));
  const int64_t offloaded = *best.find("ranks")->array()->front().find("nvme_bytes")->integer();
  EXPECT_GT(offloaded, 0);
  EXPECT_NEAR(*best.find("disk_bytes")->integer() - offloaded, taken, 0.02 * taken);
}

}  // namespace
}  // namespace strata
