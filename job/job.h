#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/io/io_engine.h"
#include "core/json.h"
#include "core/order.h"
#include "core/recompute.h"
#include "core/row_options.h"
#include "core/tier.h"
#include "core/transport.h"

namespace strata::job {

enum class DeviceChoice : uint8_t { cpu, cuda, cuda_emulated };
enum class RateSchedule : uint8_t { constant, linear, cosine, wsd };

enum class LongRows : uint8_t { truncate, drop, refuse };

enum class Quantize : uint8_t { none, nf4 };

// A point in a run, or a distance between two: "100", "3%", "1e9 tokens" or "0.5 epochs".
struct RunPoint {
  enum class Unit : uint8_t { steps, percent, tokens, epochs };

  RunPoint(int64_t steps = 0) : amount(static_cast<double>(steps)) {}
  RunPoint(double amount, Unit unit) : amount(amount), unit(unit) {}

  bool is_zero() const { return amount == 0; }
  bool operator==(const RunPoint&) const = default;

  double amount;
  Unit unit = Unit::steps;
};

// A value that the job may leave to Strata: empty means `auto`.
template <typename T>
using Auto = std::optional<T>;

// train.precision: fp8, in which all but the blocks' products are as in bf16.
constexpr DType kFp8Precision = DType::e4m3;

constexpr DType working_dtype_of(DType precision) {
  return precision == kFp8Precision ? DType::bf16 : precision;
}

// What the user asks for. Members are named after the keys of the job file, and paths are ready to open.
struct Job {
  std::filesystem::path output;
  int64_t seed = 0;
  Auto<DeviceChoice> device;
  Auto<int64_t> threads;
  bool deterministic = false;  // on a GPU: avoid attention kernels whose bits differ from run to run

  struct Lora {
    static constexpr int64_t kDefaultRank = 16, kMostRank = 4096;

    Auto<int64_t> rank;                // auto: kDefaultRank
    Auto<double> alpha;                // auto: twice the rank
    std::vector<std::string> targets;  // empty: all
    std::filesystem::path from;        // a PEFT adapter to start from, which then decides the other three
    Auto<Json::Array> train_tokens;    // ids and texts; auto: those in the data that the base never learnt
    bool experts = true;
  };

  struct Model {
    std::string from;                   // a folder or a Hub id
    std::filesystem::path config_path;  // `config` as a path
    Json config;                        // `config` inline
    std::string tokenizer;              // "bytes", a file, a folder or a Hub id; empty: the model's own
    Json::Object rope_scaling;          // empty: as in the config
    std::vector<std::string> freeze;
    std::optional<Lora> lora;
    Auto<Quantize> quantize;  // auto: as the files have them, or as the adapter of `lora.from` was trained
  } model;

  struct Data {
    struct Source {
      std::string path;
      Auto<double> weight;
      Renaming columns;      // empty: those of the section
      std::string encoding;  // empty: that of the section
    };

    struct HeldOut {
      std::string name;
      Source source;
    };

    // A later part of the run. What it leaves empty stays as in the part before.
    struct Phase {
      RunPoint from;
      std::vector<Source> train;
      std::optional<int64_t> sequence_length, global_batch, micro_batch;
    };

    std::string train;                  // `train` as one path
    std::vector<Source> train_sources;  // `train` as a list
    std::string eval;                   // `eval` as one path
    std::vector<HeldOut> eval_sets;     // `eval` as a list
    std::vector<Phase> phases;
    double eval_fraction = 0;
    Auto<int64_t> sequence_length;
    bool shuffle = true;
    bool packing = true;
    Renaming columns;
    Renaming roles;
    Auto<std::string> chat_template;  // a file, or "none"
    Json::Object template_variables;
    Auto<std::chrono::year_month_day> date;
    AssistantTurns assistant_turns = AssistantTurns::all;
    Auto<int> token_bytes;
    Auto<LongRows> long_rows;
    Auto<std::string> encoding;  // of text files, as iconv names it

    bool has_eval() const { return !eval.empty() || !eval_sets.empty(); }
    bool has_held_out() const { return has_eval() || eval_fraction > 0; }
  } data;

  struct Train {
    struct BatchRamp {
      int64_t from = 0;  // sequences
      RunPoint until;
    };

    std::optional<int64_t> steps;
    std::optional<double> epochs;
    std::optional<int64_t> tokens;
    Auto<int64_t> global_batch;
    std::optional<BatchRamp> batch_ramp;
    Auto<int64_t> micro_batch;
    Auto<DType> precision;          // f32, bf16 or kFp8Precision
    Auto<double> router_loss;       // auto: the model's own
    Auto<double> router_bias_rate;  // auto: 0.001 from random weights, else 0
    double z_loss = 0;
    RunPoint eval_every;  // 0: only before the first step and after the last
    int64_t trace_steps = 0;
    RunPoint stop_after;    // 0: never
    double time_limit = 0;  // seconds; 0: none
  } train;

  struct Optimizer {
    Auto<double> lr;
    std::array<double, 2> betas = {0.9, 0.95};
    double eps = 1e-8;
    double weight_decay = 0.1;
    std::vector<std::string> no_decay;
    double clip_norm = 1.0;
    Auto<RateSchedule> schedule;
    RunPoint warmup_steps;
    Auto<RunPoint> decay_steps;  // wsd: the last steps, in which the rate falls; auto: a tenth of all
    double min_lr = 0;
    DType state = DType::f32;
  } optimizer;

  struct Stage {
    static constexpr double kLeastShare = 0.001;  // other than 0; shares are rounded to multiples of it

    Auto<int64_t> layers;
    std::vector<int64_t> ranks;
    int64_t tensor = 1;
    std::vector<double> batch_shares;  // for each replica; empty: even
    std::vector<double> state_shares;  // for each rank; empty: even
  };

  struct Parallel {
    Auto<int64_t> data;
    Auto<int64_t> tensor;
    Auto<int64_t> pipeline;
    Auto<int64_t> expert;
    Auto<int64_t> zero;
    Auto<int64_t> shard_group;
    Auto<bool> sequence;
    Auto<Order> schedule;
    Auto<int64_t> virtual_stages;
    Auto<int64_t> wave;
    std::vector<Stage> stages;
    std::vector<std::vector<int32_t>> expert_order;  // as in ExpertShare
    Transport transport = Transport::fp32;
  } parallel;

  struct Offload {
    Auto<Tier> parameters, gradients, optimizer, activations;
    Auto<Recompute> recompute;
    std::vector<std::filesystem::path> nvme_paths;  // empty: the run folder
    Auto<IoEngine> io;
    Auto<double> host_updates;
    DType gradient_dtype = DType::f32;
  } offload;

  struct Memory {
    Auto<int64_t> device;  // bytes
    Auto<int64_t> host;
  } memory;

  // In progress or in time; neither is off.
  struct Interval {
    RunPoint progress;
    double seconds = 0;

    bool is_on() const { return !progress.is_zero() || seconds > 0; }
  };

  struct Checkpoint {
    struct Resume {
      bool never = false;
      std::filesystem::path from;  // empty: the run's own newest
    };

    Interval every = {.seconds = 1800};
    int64_t keep = 3;     // 0: all
    RunPoint keep_every;  // between milestones; 0: none
    Resume resume;
    std::vector<std::string> allow_changes;
    Interval memory_every;
    std::filesystem::path local_path;
    Auto<Interval> local_every;

    Interval local_interval() const {
      return local_every.value_or(Interval{.seconds = local_path.empty() ? 0.0 : 300});
    }
  } checkpoint;

  struct Recovery {
    double timeout = 600;  // seconds; 0: none
    int64_t max_skipped_steps = 10;
    double spike_factor = 0;  // 0: no loss is a spike
    Interval compare_every = {.seconds = 600};
    bool replan = true;
  } recovery;

  struct Export {
    bool at_end = true;
    Auto<DType> dtype;
    bool merge = true;
  } export_;

  std::filesystem::path file;  // the job file, if there is one

  // Where each key was set, such as "job.yaml:14". A key left `auto` has no entry.
  std::map<std::string, std::string, std::less<>> origins;

  // What was said of the job, as against left out. A run that goes on keeps its own value for the rest.
  struct Stated {
    std::map<std::string, std::string, std::less<>> in_file;  // each key of the job file, and its value there
    std::set<std::string, std::less<>> overridden;
    std::set<std::string, std::less<>> remembered;  // by the run, from an earlier start
  } stated;

  // Whether `strata launch` may change the plan of a run that could go on as it is.
  bool may_replan() const { return recovery.replan && !deterministic && checkpoint.every.is_on(); }

  // The start of a message about a key: "job.yaml:14: data.sequence_length", or the bare key.
  std::string locate(std::string_view key) const;
  std::string text_of(std::string_view key) const;  // its value, as YAML
};

// With the rank and alpha that `auto` stands for, unless `from` names an adapter, which decides them.
Job::Lora with_defaults(Job::Lora lora);

enum class JobUse : uint8_t { train, evaluate, show_data };

// Throws an InputError for a missing key, a value out of range or keys that contradict each other.
void validate(const Job& job, JobUse use);

// A job file that reads back as this job, from any folder. Keys that are unset or `auto` are left out.
std::string to_yaml(const Job& job);

}  // namespace strata::job

namespace strata {
using job::Auto, job::Job;
}
