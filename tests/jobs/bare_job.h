#pragma once

// Jobs that state little, in a folder that also has the fixture's job.yaml.

#include <numeric>

#include "engine/folder/events.h"
#include "launcher/job_file.h"
#include "tests/launcher/command_fixture.h"

namespace strata {

class BareJob : public Command {
 protected:
  BareJob() {
    folder.write("bare.yaml", R"(output: run
device: cpu
threads: 1
model:
  config: {model_type: llama, vocab_size: 257, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1,
           num_attention_heads: 1, max_position_embeddings: 2048}
  tokenizer: bytes
data: {train: rows.jsonl}
)");
  }

  const Words train = {"train", "bare.yaml"};

  // Rows of ids, whose lengths tell them apart in metrics.jsonl.
  void write_rows(const fs::path& name, const std::vector<int>& lengths) const {
    std::string rows;
    for (const int length : lengths) {
      std::vector<int> ids(length);
      std::iota(ids.begin(), ids.end(), 1);
      rows += fmt::format("{{\"input_ids\": [{}]}}\n", fmt::join(ids, ","));
    }
    folder.write(name, rows);
  }

  Job resolved(const fs::path& run = "run") const { return read_job(at(run) / "job.yaml"); }
  std::vector<double> metric(const char* field) const { return column("run/metrics.jsonl", field); }

  double total(const char* field) const {
    const std::vector<double> values = metric(field);
    return std::accumulate(values.begin(), values.end(), 0.0);
  }

  Words checkpoints(const fs::path& run = "run") const { return names_in(at(run) / "checkpoints"); }

  // Of the latest start.
  std::string start_event(const char* field) const {
    std::string text;
    for (const RunEvent& event : EventLog(at("run")).read()) {
      if (event.kind == "start") text = event.line.find(field)->dump();
    }
    return text;
  }
};

}  // namespace strata
