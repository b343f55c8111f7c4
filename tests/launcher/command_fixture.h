#pragma once

// A folder with a small job, in which to run the built programs.

#include <fmt/format.h>

#include <cmath>
#include <cstdlib>

#include "core/json.h"
#include "tests/launcher/process.h"

namespace strata {

inline Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

// Whether a command has ended with `status`, and its standard error has each of `parts`.
inline testing::AssertionResult exits(const Outcome& outcome, int status, Phrases parts = {}) {
  if (outcome.status == status) return mentions(outcome.err, parts);
  return testing::AssertionFailure() << "status " << outcome.status << ": " << outcome.err;
}

inline const std::string kStrata = STRATA_PROGRAMS "/strata";
inline const std::string kPath = fmt::format("PATH={}", std::getenv("PATH"));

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

  // Any program, in the folder. It gets no PATH unless `variables` has one.
  Process::Options command(const Words& words, Words variables = {}) const {
    if (const char* path = std::getenv("LD_LIBRARY_PATH"))
      variables.push_back(fmt::format("LD_LIBRARY_PATH={}", path));
    return {words, variables + Words{"HOME=" + folder.path().string(), "HF_HUB_OFFLINE=1"}, folder.path()};
  }

  Process::Options options(const Words& arguments) const { return command(Words{kStrata} + arguments); }

  Outcome run(const Words& arguments, const Words& variables = {}) const {
    return Process(command(Words{kStrata} + arguments, variables)).wait();
  }

  void stop(const Words& arguments) const { ASSERT_TRUE(exits(run(arguments), 75)); }

  // Standard output of a command that must succeed.
  std::string succeed(const Words& arguments) const {
    const Outcome outcome = run(arguments);
    EXPECT_TRUE(exits(outcome, 0));
    return outcome.out;
  }

  // What a command prints with --json.
  Json json(const Words& arguments, int status = 0) const {
    const Outcome outcome = run(arguments + Words{"--json"});
    EXPECT_TRUE(exits(outcome, status));
    return Json::parse(outcome.out, "the output");
  }

  // Whether the command exits 2 with this message, and leaves no run folder behind.
  testing::AssertionResult refuses(const Words& arguments, Phrases parts) const {
    const Outcome outcome = run(arguments);
    if (fs::exists(at("run"))) return testing::AssertionFailure() << "a run folder is left: " << outcome.err;
    return exits(outcome, 2, parts);
  }

  fs::path at(const fs::path& name) const { return folder.path() / name; }
  std::string contents(const fs::path& name) const { return contents_of(at(name)); }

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
