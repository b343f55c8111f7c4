// Trains a tiny model through the C++ API, then samples from it.
//
//   build/release/bin/train_example configs/text/train.txt runs/example

#include <iostream>

#include "engine/commands.h"

namespace {

// The library never prints; an observer hears of each step.
class LossPrinter : public strata::Observer {
  void step_finished(const strata::StepMetrics& metrics) override {
    if (metrics.step % 10 == 0) std::cout << "step " << metrics.step << ": loss " << metrics.loss << '\n';
  }
};

// Members are named after the keys of a job file, and have the same defaults.
strata::Job make_job(const char* text, const char* output) {
  strata::Job job;
  job.output = output;
  job.model.config =
      strata::Json::Object{{"model_type", "llama"},    {"vocab_size", 257},      {"hidden_size", 64},
                           {"intermediate_size", 128}, {"num_hidden_layers", 2}, {"num_attention_heads", 2}};
  job.model.tokenizer = "bytes";
  job.data.train = text;
  job.data.sequence_length = 64;
  job.train.steps = 40;
  job.train.global_batch = 4;
  job.optimizer.lr = 5e-3;
  return job;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: train_example TEXT_FILE OUTPUT_FOLDER\n";
    return 2;
  }
  const strata::Environment environment = strata::Environment::from_process();
  const strata::Job job = make_job(argv[1], argv[2]);
  LossPrinter printer;
  strata::train(job, environment, printer);

  std::cout << "sample: The ";
  strata::generate({.model = job.output / "model", .prompt = "The ", .max_tokens = 40}, environment, printer,
                   [](std::string_view piece) { std::cout << piece; });
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
