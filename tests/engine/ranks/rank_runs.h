#pragma once

// Training runs on some of the ranks that mpirun started this test with. All ranks make the same calls.

#include <atomic>
#include <functional>
#include <string>

#include "core/ranks.h"
#include "tests/engine/runs.h"

namespace strata {

int started_ranks();
int started_rank();  // this one
bool is_emulated();  // or else the ranks are on the CPU

// What one rank of a run has to itself.
struct Site {
  Environment environment;           // its world is the run's ranks
  std::filesystem::path folder;      // which they share
  std::atomic<int64_t>& bytes_sent;  // by this rank so far, counted where they are handed to MPI
};

// Calls `work` on the first `ranks` ranks. On the CPU, streams pause at random and new memory holds NaN.
// With `ranks_of_host`, each so many in a row pretend to have a host of their own.
void on_ranks(int ranks, const std::function<void(Site&)>& work, int ranks_of_host = 0);

// Ten steps of twelve rows of unequal length, with the held-out loss. `model` is a folder of
// tests/references, or one of deep_gpt2, deep_llama and deep_qwen3, which have six layers, or deep_moe, which
// has four of 11 experts. `keys` is YAML that overrides the rest.
Job job_with(const std::string& model, const std::string& keys = "");

std::vector<Sequence> read_samples(const Samples& samples, Range positions);

// Only the first rank gets the weights.
Outcome run_at(Site& site, Job job);

}  // namespace strata
