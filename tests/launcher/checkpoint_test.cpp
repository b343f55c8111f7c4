// Checkpoints, as a user meets them.

#include <random>
#include <thread>

#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

using Checkpoints = Command;

TEST_F(Checkpoints, StopWithStatus75AndServeTheTools) {
  const Words train = {"train", "job.yaml", "train.stop_after=3", "checkpoint.every=2"};
  const Outcome stopped = run(train);
  EXPECT_EQ(stopped.status, 75) << stopped.err;
  EXPECT_TRUE(mentions(stopped.out, {"step-00000002", "step-00000003", "run the same command"}));
  const std::string sample = succeed({"generate", "run", "--prompt", "a"});
  succeed({"ckpt", "export", "run", "--to", "hf", "--out", "exported"});
  EXPECT_EQ(succeed({"generate", "exported", "--prompt", "a"}), sample);
  EXPECT_TRUE(mentions(succeed(train), {"resumed", "after step 3"}));
  EXPECT_EQ(column("run/metrics.jsonl", "step"), (std::vector<double>{1, 2, 3, 4}));

  const Json::Array listed = *json({"ckpt", "list", "run"}).find("checkpoints")->array();
  ASSERT_EQ(listed.size(), 3U);
  EXPECT_EQ(*listed.back().find("path")->string(), "run/checkpoints/step-00000004");
  EXPECT_EQ(*json({"ckpt", "inspect", "run"}).find("job")->find("optimizer.lr")->string(), "0.01");
  EXPECT_TRUE(mentions(succeed({"ckpt", "inspect", "run"}), {"lm_head.weight", "[257, 16]", "0 non-finite"}));
  succeed({"ckpt", "diff", "run", "run/checkpoints/step-00000004/"});
  EXPECT_FALSE(*json({"ckpt", "diff", "run", "run/checkpoints/step-00000002"}, 1).find("same")->boolean());

  succeed({"ckpt", "verify", "run"});
  fs::resize_file(at("run/checkpoints/step-00000004/rank-00000.bin"), 5);
  fs::remove(at("run/checkpoints/step-00000004/tokenizer.json"));
  EXPECT_TRUE(mentions(json({"ckpt", "verify", "run"}, 1).dump(),
                       {"rank-00000.bin", "5 bytes", "tokenizer.json", "missing"}));
  EXPECT_TRUE(mentions(succeed({"ckpt", "list", "run"}), {"FAULT"}));
}

TEST_F(Checkpoints, BadUsageIsRefused) {
  EXPECT_TRUE(refuses({"ckpt", "verify", "nowhere"}, {"nowhere", "no such folder"}));
  EXPECT_TRUE(refuses({"ckpt", "list", "."}, {"holds no checkpoint"}));
  EXPECT_TRUE(refuses({"ckpt", "export", ".", "--to", "onnx", "--out", "x"}, {"hf, peft or hdf5"}));
  EXPECT_TRUE(refuses({"train", "job.yaml", "checkpoint.local_every=5"}, {"checkpoint.local_path"}));
  EXPECT_TRUE(exits(run({"train", "job.yaml", "checkpoint.local_path=job.yaml/x"}), 2,
                    {"job.yaml/x", "checkpoint.local_path"}));
}

// A third die while they start, which is when they clean up and load; the rest while they train and save.
TEST_F(Checkpoints, AHundredKillsLoseNothing) {
  const Words job = {"train", "job.yaml", "train.steps=1e6", "data.eval=auto", "checkpoint.keep=1"};
  const Words train = job + Words{"checkpoint.memory_every=1", "checkpoint.local_path=local",
                                  "checkpoint.local_every=2", "checkpoint.every=3"};
  std::mt19937 random(1);
  std::chrono::duration<double> start_up{0.05};
  int64_t safe = 0, resumes = 0;  // a step that was said to be saved or resumed
  const auto last_number_after = [](const std::string& text, const std::string& words) {
    const size_t at = text.rfind(words);
    return at == std::string::npos ? 0 : std::stoll(text.substr(at + words.size()));
  };
  for (int kill = 0; kill < 100; ++kill) {
    const auto started = std::chrono::steady_clock::now();
    Process process(options(train));
    const bool trains = kill % 3 != 2;
    if (trains) {
      ASSERT_TRUE(process.prints("tokens/s")) << process.wait().err;
      start_up = std::chrono::steady_clock::now() - started;
    }
    std::this_thread::sleep_for(std::uniform_real_distribution(0.0, 1.0)(random) *
                                (trains ? std::chrono::duration<double>(0.03) : start_up));
    const Outcome outcome = process.kill();
    ASSERT_EQ(outcome.status, 137) << outcome.err;
    ASSERT_EQ(outcome.err.find("unusable"), std::string::npos) << outcome.err;
    const int64_t resumed = last_number_after(outcome.out, "resumed   after step ");
    ASSERT_TRUE(resumed >= safe || (!trains && resumed == 0)) << outcome.out;
    resumes += resumed > 0 ? 1 : 0;
    safe = std::max({safe, resumed, static_cast<int64_t>(last_number_after(outcome.out, "saved     step "))});
  }
  EXPECT_GT(resumes, 30);

  const std::string last = fmt::format("train.stop_after={}", column("run/metrics.jsonl", "step").size() + 1);
  stop(train + Words{last});
  stop(job + Words{last, "output=straight"});
  succeed({"ckpt", "diff", "run", "straight"});
  EXPECT_EQ(column("run/metrics.jsonl", "loss"), column("straight/metrics.jsonl", "loss"));
  EXPECT_EQ(names_in(at("run/checkpoints")).size(), 1);
}

}  // namespace
}  // namespace strata
