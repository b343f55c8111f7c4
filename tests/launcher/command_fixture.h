#pragma once

// A folder with a small job, in which to run the built programs.

#include <fmt/format.h>

#include <cmath>
#include <cstdlib>
#include <sstream>

#include "core/file.h"
#include "core/json.h"
#include "tests/launcher/process.h"

namespace strata {

constexpr std::string_view kJob = R"(output: run
device: cpu
threads: 1
model:
  config: {model_type: llama, vocab_size: 257, hidden_size: 16, intermediate_size: 32, num_hidden_layers: 1,
           num_attention_heads: 2, max_position_embeddings: 64}
  tokenizer: bytes
data: {train: rows.jsonl, eval: rows.jsonl, sequence_length: 32}
train: {steps: 4, global_batch: 2, precision: fp32}
optimizer: {lr: 1e-2}
)";

class Command : public testing::Test {
 protected:
  Command() {
    folder.write("job.yaml", kJob);
    folder.write("rows.jsonl", "\xef\xbb\xbf{\"text\": \"abc\"}\r\n\r\n{\"text\": \"a cab \\u001b[2J\"}\r\n");
  }

  Process::Options options(const Words& arguments, const char* program = "strata") const {
    Process::Options options{.arguments = {fs::path(STRATA_PROGRAMS) / program},
                             .variables = {"HOME=" + folder.path().string(), "HF_HUB_OFFLINE=1"},
                             .folder = folder.path()};
    options.arguments.insert(options.arguments.end(), arguments.begin(), arguments.end());
    if (const char* path = std::getenv("LD_LIBRARY_PATH"))
      options.variables.push_back(fmt::format("LD_LIBRARY_PATH={}", path));
    return options;
  }

  Outcome run(const Words& arguments) const { return Process(options(arguments)).wait(); }

  // Standard output of a command that must succeed.
  std::string succeed(const Words& arguments) const {
    const Outcome outcome = run(arguments);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out;
  }

  // Whether the command exits 2 with this message, and leaves no run folder behind.
  testing::AssertionResult refuses(const Words& arguments, Phrases parts) const {
    const Outcome outcome = run(arguments);
    if (outcome.status != 2 || fs::exists(folder.path() / "run")) {
      return testing::AssertionFailure() << "status " << outcome.status << ": " << outcome.err;
    }
    return mentions(outcome.err, parts);
  }

  std::string contents(const fs::path& name) const { return contents_of(folder.path() / name); }

  std::vector<double> column(const fs::path& name, const char* field) const {
    std::vector<double> values;
    for (const std::string& line : split_lines(contents(name))) {
      const Json row = Json::parse(line, name.string());
      values.push_back(row.find(field) != nullptr ? std::stod(row.find(field)->dump()) : std::nan(""));
    }
    return values;
  }

  TemporaryFolder folder;
};

}  // namespace strata
