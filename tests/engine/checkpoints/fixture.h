#pragma once

#include <functional>

#include "checkpoint/folder.h"
#include "core/cpu/cpu_device.h"
#include "engine/checkpoints/tools.h"
#include "tests/engine/runs.h"

namespace strata {

// The real disk, with hooks before each write to a rank's file, and before a file is opened for reading.
class WatchedFiles final : public FileSystem {
 public:
  std::function<void(const fs::path&)> before_write, before_open;
  std::optional<int64_t> free_space;  // in place of the disk's

  std::unique_ptr<OpenFile> open(const fs::path& path) override {
    if (before_open) before_open(path);
    return real_.open(path);
  }
  std::unique_ptr<OpenFile> open_to_write(const fs::path& path) override {
    if (!before_write || path.extension() != ".bin") return real_.open_to_write(path);
    return std::make_unique<Watched>(*this, real_.open_to_write(path));
  }
  bool exists(const fs::path& path) override { return real_.exists(path); }
  std::vector<std::string> list(const fs::path& folder) override { return real_.list(folder); }
  void make_folder(const fs::path& folder, Privacy privacy) override { real_.make_folder(folder, privacy); }
  void rename(const fs::path& from, const fs::path& to) override { real_.rename(from, to); }
  void remove(const fs::path& path) override { real_.remove(path); }
  void sync_folder(const fs::path& /*folder*/) override {}
  std::optional<int64_t> free_bytes(const fs::path& path) override {
    return free_space ? free_space : real_.free_bytes(path);
  }
  std::unique_ptr<Lock> try_lock(const fs::path& folder) override { return real_.try_lock(folder); }

 private:
  struct Watched : OpenFile {
    Watched(WatchedFiles& files, std::unique_ptr<OpenFile> file)
        : OpenFile(file->path()), files(files), file(std::move(file)) {}
    int64_t size() const override { return file->size(); }
    void resize(int64_t bytes) override { file->resize(bytes); }
    void read_at(int64_t offset, std::span<std::byte> into) override { file->read_at(offset, into); }
    void write_at(int64_t offset, std::span<const std::byte> from) override {
      files.before_write(path());
      file->write_at(offset, from);
    }
    void sync() override {}

    WatchedFiles& files;
    std::unique_ptr<OpenFile> file;
  };

  FileSystem& real_ = real_file_system();
};

// Runs of one job in folders that last, on streams and threads that pause at random.
class Resuming : public testing::Test {
 protected:
  struct Died : std::exception {};

  struct Start : Outcome {
    void step_finished(const StepMetrics& metrics) override {
      Outcome::step_finished(metrics);
      if (on_step) on_step(metrics.step);
    }
    void fact(std::string_view topic, std::string_view text) override {
      Outcome::fact(topic, text);
      if (topic == "changed") changes += std::string(text) + '\n';
    }

    std::function<void(int64_t)> on_step;
    std::string changes;
    Ending ending = Ending::finished;
  };

  // Ten steps are two and a half epochs.
  Resuming() {
    set("train: {global_batch: 10}, data: {shuffle: true, eval: tests/references/rows.jsonl}, optimizer: "
        "{schedule: cosine}");
  }

  void set(const std::string& keys) { job = with(job, keys); }

  fs::path at(const fs::path& name) const { return folder.path() / name; }
  std::string bytes_of(const fs::path& file) const { return contents_of(at(file)); }
  fs::path saved(const fs::path& name, int64_t step) const {
    return at(name) / "checkpoints" / checkpoint::name_of_step(step);
  }

  Environment environment() {
    return {.hub = {.offline = true},
            .cache_folder = at("cache"),
            .shared_memory_folder = at("shm"),
            .file_system = &files};
  }

  Start start(const fs::path& name, const std::string& keys = "",
              const std::function<void(int64_t)>& on_step = {}) {
    Job own = with(job, keys);
    own.output = at(name);
    const auto device = open_cpu_device({.threads = 2, .disturbance_seed = ++starts});
    Environment disturbed = environment();
    disturbed.stop_signal = &stop_signal;
    disturbed.device = device.get();
    disturbed.disturbance_seed = starts;
    Start result;
    result.on_step = on_step;
    result.ending = train(own, disturbed, result);
    if (fs::exists(own.output / "model")) result.weights = read_weights(own.output / "model");
    return result;
  }

  testing::AssertionResult refuses(const fs::path& name, const std::string& keys, Phrases parts) {
    return refused([&] { start(name, keys); }, parts);
  }

  void export_to(const fs::path& out, const fs::path& run,
                 ExportRequest::Format format = ExportRequest::Format::hugging_face) const {
    Reporter reporter;
    export_checkpoint({at(run), format, at(out)}, {}, reporter);
  }

  void die_after(int64_t last, const fs::path& name, const std::string& keys) {
    const auto die = [last](int64_t step) {
      if (step == last) throw Died();
    };
    EXPECT_THROW(start(name, keys, die), Died);
  }

  // The lines, without their times.
  std::string lines(const fs::path& file) const {
    std::string text;
    for (const std::string& line : split_lines(bytes_of(file)))
      text += line.substr(0, line.find("\"step_seconds")) + '\n';
    return text;
  }

  void expect_same_run(const fs::path& a, const fs::path& b) const {
    EXPECT_TRUE(same_state(at(a), at(b)));
    EXPECT_EQ(lines(a / "metrics.jsonl"), lines(b / "metrics.jsonl"));
    if (!job.data.eval.empty()) {
      EXPECT_EQ(lines(a / "eval.jsonl"), lines(b / "eval.jsonl"));
    }
    EXPECT_TRUE(bytes_of(a / "model/model.safetensors") == bytes_of(b / "model/model.safetensors"));
  }

  TemporaryFolder folder;
  WatchedFiles files;
  StopSignal stop_signal;
  Job job = reference_job("gpt2");
  uint64_t starts = 0;
};

}  // namespace strata
