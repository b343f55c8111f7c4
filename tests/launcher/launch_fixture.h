#pragma once

// A job without an end under `strata launch`, and ways to harm its ranks.

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <optional>

#include "engine/folder/events.h"
#include "tests/launcher/command_fixture.h"

namespace strata {

class Launched : public Command {
 protected:
  ~Launched() override {
    launch.reset();
    for (const pid_t id : processes("")) ::kill(id, SIGKILL);
  }

  // `strata` with the test's keys, under any program that `before` names.
  Process::Options with_keys(const Words& before, const Words& arguments) const {
    return command(before + Words{kStrata} + arguments + keys,
                   {kPath, "OMPI_MCA_btl=self,vader", "COMMAND=1"});
  }

  void add_keys(const Words& more) { keys.insert(keys.end(), more.begin(), more.end()); }

  void start() { launch.emplace(with_keys({}, {"launch", "-n", "2", "job.yaml"})); }

  std::vector<RunEvent> events(std::string_view kind) const {
    std::vector<RunEvent> all = log.read();
    std::erase_if(all, [&](const RunEvent& event) { return event.kind != kind; });
    return all;
  }

  // Waits until the job has started this many times, and taken some steps since. False if it ends first.
  bool trains(size_t starts) const {
    for (; !launch->has_ended(); ::usleep(10'000)) {
      const std::vector<RunEvent> all = events("start");
      if (all.size() < starts) continue;
      const double cut = all.back().number("step") + all.back().number("lost_steps");
      if (static_cast<double>(log.last_step()) > cut + 10) return true;
    }
    return false;
  }

  // Those of this test that have such a variable. All that it starts have its folder as their home.
  std::vector<pid_t> processes(const std::string& variable) const {
    std::vector<pid_t> found;
    for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
      if (std::isdigit(entry.path().filename().native().front()) == 0) continue;
      std::ifstream file(entry.path() / "environ");
      bool is_ours = false, has_it = variable.empty();
      for (std::string own; std::getline(file, own, '\0');) {
        is_ours = is_ours || own == "HOME=" + folder.path().string();
        has_it = has_it || own == variable;
      }
      if (is_ours && has_it) found.push_back(std::stoi(entry.path().filename()));
    }
    return found;
  }

  pid_t rank(int number) const { return processes(fmt::format("OMPI_COMM_WORLD_RANK={}", number)).at(0); }

  // Changes the first value of a token's embedding in a rank's memory, as a faulty chip might. Training must
  // not move it.
  void corrupt(int number, int64_t token, float value) const {
    const std::string file = contents("initial/model/model.safetensors");
    const size_t header = *reinterpret_cast<const uint64_t*>(file.data()), row_bytes = 16 * sizeof(float);
    const Json tensors = Json::parse(file.substr(8, header), "the header");
    const int64_t offset =
        *tensors.find("model.embed_tokens.weight")->find("data_offsets")->array()->front().integer();
    const std::string row = file.substr(8 + header + offset + token * row_bytes, row_bytes);

    const fs::path process = fmt::format("/proc/{}", rank(number));
    const int memory = ::open((process / "mem").c_str(), O_RDWR);
    std::ifstream maps(process / "maps");
    int changed = 0;
    for (std::string line; std::getline(maps, line);) {
      const int64_t first = static_cast<int64_t>(std::stoull(line, nullptr, 16)),
                    end = static_cast<int64_t>(std::stoull(line.substr(line.find('-') + 1), nullptr, 16));
      if (line.find(" rw-p ") == std::string::npos) continue;
      std::string bytes(end - first, '\0');
      if (::pread(memory, bytes.data(), bytes.size(), first) < 0) continue;
      for (size_t at = bytes.find(row); at != std::string::npos; at = bytes.find(row, at + 1))
        changed += ::pwrite(memory, &value, sizeof value, first + static_cast<int64_t>(at)) > 0 ? 1 : 0;
    }
    ::close(memory);
    ASSERT_GT(changed, 0);
  }

  // Stops the job, and trains another to the same step without a fault. Gives `ckpt diff --json` of the two.
  Json stop_and_compare(const std::string& ranks = "2") {
    folder.write("run/STOP", "");
    outcome = launch->wait();
    EXPECT_EQ(outcome.status, 75) << outcome.err;
    add_keys({"output=straight", fmt::format("train.stop_after={}", log.last_step()),
              "checkpoint.memory_every=0", "checkpoint.every=0"});
    EXPECT_EQ(Process(with_keys({}, {"launch", "-n", ranks, "job.yaml"})).wait().status, 75);
    EXPECT_EQ(column("run/metrics.jsonl", "step"), column("straight/metrics.jsonl", "step"));
    return Json::parse(run({"ckpt", "diff", "run", "straight", "--json"}).out, "the difference");
  }

  void expect_same_bits() {
    EXPECT_TRUE(*stop_and_compare().find("same")->boolean());
    EXPECT_EQ(column("run/metrics.jsonl", "loss"), column("straight/metrics.jsonl", "loss"));
    EXPECT_EQ(processes("").size(), 0U);
  }

  Words keys = {"train.steps=1e9",   "train.global_batch=4",     "data.eval=auto",
                "optimizer.lr=1e-4", "optimizer.weight_decay=0", "checkpoint.every=5"};
  EventLog log{at("run")};
  std::optional<Process> launch;
  Outcome outcome;
};

}  // namespace strata
