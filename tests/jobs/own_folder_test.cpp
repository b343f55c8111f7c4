// A run owns its folder, and only what it wrote there.

#include <sys/file.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "engine/folder/folder_lock.h"
#include "tests/jobs/bare_job.h"

// As on Lustre without the flock option, for the locks of this process alone.
extern "C" int flock(int /*descriptor*/, int /*operation*/) noexcept {
  return 0;
}

namespace strata {
namespace {

using OwnFolder = BareJob;
using Lock = FolderLock::Outcome;

std::map<fs::path, std::string> files_in(const fs::path& folder) {
  std::map<fs::path, std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder))
    files[entry.path()] = entry.is_regular_file() ? contents_of(entry.path()) : "";
  return files;
}

TEST_F(OwnFolder, AJobWhoseFolderHasGoneLeavesTheNextOneAlone) {
  // No save is under way when it is frozen: recovery_test.cpp takes the folder at set points of one.
  const Words job = {"train", "job.yaml"};
  Process first(options(job + Words{"train.steps=1e9", "checkpoint.every=0"}));
  while (!first.has_ended() && EventLog(at("run")).last_step() < 3) ::usleep(1000);
  ::kill(first.id(), SIGSTOP);
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  fs::remove_all(at("run"));
  succeed(job + Words{"seed=1"});
  const auto before = files_in(at("run"));
  ::kill(first.id(), SIGCONT);
  EXPECT_TRUE(exits(first.wait(), 1, {"run folder", "removed"}));
  EXPECT_TRUE(files_in(at("run")) == before);
}

TEST_F(OwnFolder, ALiveJobKeepsOthersOutWithoutFlock) {
  Process live(options({"train", "job.yaml", "train.steps=1e9"}));
  ASSERT_TRUE(live.prints("before training"));
  EXPECT_TRUE(FolderLock(at("run")).is_busy());
  fs::create_directory(at("copy"));
  fs::copy(at("run/.lock"), at("copy"));
  EXPECT_FALSE(FolderLock(at("copy")).is_busy());
  live.kill();
  EXPECT_EQ(FolderLock(at("run")).acquire(), Lock::acquired);
}

TEST_F(OwnFolder, OfJobsThatStartTogetherWithoutFlockOneGetsIt) {
  std::vector<std::unique_ptr<FolderLock>> locks(8);
  for (auto& lock : locks) lock = std::make_unique<FolderLock>(folder.path());
  std::vector<Lock> outcomes(locks.size());
  {
    std::vector<std::jthread> threads(locks.size());
    for (size_t i = 0; i < locks.size(); ++i)
      threads[i] = std::jthread([&, i] { outcomes[i] = locks[i]->acquire(); });
  }
  EXPECT_EQ(std::ranges::count(outcomes, Lock::acquired), 1);
}

TEST_F(OwnFolder, AHolderOnAnotherHostCountsForAsLongAsItTouchesTheLock) {
  FolderLock holder(folder.path());
  ASSERT_EQ(holder.acquire(), Lock::acquired);
  std::string text = contents(".lock");
  text.front() = '?';  // another boot id
  File::create(at(".lock")).write(text);
  {
    const std::jthread heartbeat([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(50)))
        fs::last_write_time(at(".lock"), fs::file_time_type::clock::now());
    });
    EXPECT_TRUE(FolderLock(folder.path()).is_busy());
  }
  EXPECT_FALSE(holder.claim().is_held());
  EXPECT_FALSE(FolderLock(folder.path()).is_busy());
}

TEST_F(OwnFolder, MoreStepsRemoveOnlyWhatStrataWrote) {
  const Words job = {"train", "job.yaml", "checkpoint.keep=1"};
  succeed(job);
  const std::string weights = contents("run/model/model.safetensors");
  const Words own = {"README.md", ".git/HEAD", "model.gguf"};
  for (const std::string& name : own) folder.write("run/model/" + name, name);
  folder.write("run/model/config.json", "edited");
  folder.write("run/checkpoints/step-00000004/notes.txt", "notes");
  succeed(job + Words{"train.steps=6"});
  succeed(job + Words{"train.steps=8"});
  for (const std::string& name : own) EXPECT_EQ(contents("run/model/" + name), name);
  EXPECT_EQ(contents("run/model/config.json.kept"), "edited");
  EXPECT_FALSE(fs::exists(at("run/model/tokenizer.json.kept")));
  EXPECT_NE(contents("run/model/model.safetensors"), weights);
  EXPECT_EQ(checkpoints(), (Words{"step-00000004.kept", "step-00000008"}));
  EXPECT_EQ(contents("run/checkpoints/step-00000004.kept/notes.txt"), "notes");

  // A crash between the renames of an export.
  fs::rename(at("run/model"), at("run/model.replaced"));
  fs::create_directory(at("run/model"));
  stop(job + Words{"train.steps=10", "train.stop_after=9"});
  EXPECT_EQ(contents("run/model/.git/HEAD"), ".git/HEAD");
}

TEST_F(OwnFolder, GenerateTakesTheNewestResult) {
  const auto sample = [&](const char* model) {
    return succeed({"generate", model, "--prompt", "a", "--max-tokens", "30", "--threads", "1"});
  };
  succeed({"train", "job.yaml", "train.steps=1"});
  stop({"train", "job.yaml", "train.steps=100", "train.stop_after=40"});
  ASSERT_NE(sample("run/checkpoints/step-00000040"), sample("run/model"));
  EXPECT_EQ(sample("run"), sample("run/checkpoints/step-00000040"));
  succeed({"train", "job.yaml", "train.steps=100", "checkpoint.every=0"});
  EXPECT_EQ(sample("run"), sample("run/model"));
  const auto loss_from = [&](const std::string& model) {
    fs::remove_all(at("next"));
    succeed({"train", "job.yaml", "output=next", "train.steps=1", "model.from=" + model});
    return column("next/metrics.jsonl", "loss");
  };
  EXPECT_EQ(loss_from("run"), loss_from("run/model"));
}

TEST_F(OwnFolder, ALoraRunOutlastsAMoveAndACopyOverItsBase) {
  succeed({"train", "job.yaml", "output=base", "train.steps=1"});
  const Words job = {"train", "job.yaml", "model.from=base/model", "model.lora=true", "export.merge=false"};
  stop(job + Words{"train.stop_after=2"});
  std::ofstream(at("base/model/model.safetensors")) << "written in place";
  succeed(job);
  fs::rename(at("run"), at("moved"));
  succeed({"generate", "moved", "--prompt", "a", "--max-tokens", "1"});
}

TEST_F(OwnFolder, ARunOutlastsTheFolderOfItsTokenizer) {
  succeed({"train", "job.yaml", "output=base", "train.steps=1"});
  const Words job = {"train", "job.yaml", "model.tokenizer=base/model"};
  stop(job + Words{"train.stop_after=2"});
  fs::remove_all(at("base"));
  succeed(job);
}

}  // namespace
}  // namespace strata
