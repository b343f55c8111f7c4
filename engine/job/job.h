#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/json.h"
#include "core/recompute.h"
#include "parallel/order.h"

namespace strata {

enum class DeviceChoice : uint8_t { cpu, cuda, cuda_emulated };
enum class RateSchedule : uint8_t { constant, linear, cosine, wsd };

// A value that the job may leave to Strata: empty means `auto`.
template <typename T>
using Auto = std::optional<T>;

// What the user asks for. Members are named after the keys of the job file, and paths are ready to open.
struct Job {
  std::filesystem::path output;
  int64_t seed = 0;
  Auto<DeviceChoice> device;
  Auto<int64_t> threads;
  bool deterministic = false;  // on a GPU: avoid attention kernels whose bits differ from run to run

  struct Model {
    std::string from;                   // a folder or a Hub id
    std::filesystem::path config_path;  // `config` as a path
    Json config;                        // `config` inline
    std::string tokenizer;              // "bytes", a file, a folder or a Hub id; empty: the model's own
  } model;

  struct Data {
    std::string train;
    std::string eval;
    Auto<int64_t> sequence_length;  // auto: 1024, or the model's limit if that is less
    bool shuffle = true;
    bool packing = true;
  } data;

  struct Train {
    std::optional<int64_t> steps;
    std::optional<double> epochs;
    std::optional<int64_t> tokens;
    int64_t global_batch = 32;
    Auto<int64_t> micro_batch;
    Auto<DType> precision;
    int64_t eval_every = 0;  // 0: only before the first step and after the last
    int64_t trace_steps = 0;
  } train;

  struct Optimizer {
    double lr = 3e-4;
    std::array<double, 2> betas = {0.9, 0.95};
    double eps = 1e-8;
    double weight_decay = 0.1;
    double clip_norm = 1.0;
    RateSchedule schedule = RateSchedule::cosine;
    int64_t warmup_steps = 0;
    Auto<int64_t> decay_steps;  // wsd: the last steps, in which the rate falls; auto: a tenth of all
    double min_lr = 0;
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
    Auto<int64_t> zero;
    Auto<int64_t> shard_group;
    Auto<bool> sequence;
    Auto<Order> schedule;
    Auto<int64_t> virtual_stages;
    Auto<int64_t> wave;
    std::vector<Stage> stages;
  } parallel;

  struct Offload {
    Auto<Recompute> recompute;
  } offload;

  struct Memory {
    Auto<int64_t> device;  // bytes
    Auto<int64_t> host;
  } memory;

  struct Recovery {
    double timeout = 600;  // seconds; 0: none
    int64_t max_skipped_steps = 10;
  } recovery;

  struct Export {
    bool at_end = true;
    Auto<DType> dtype;
  } export_;

  std::filesystem::path file;  // the job file, if there is one

  // Where each key was set, such as "job.yaml:14". A key left `auto` has no entry.
  std::map<std::string, std::string, std::less<>> origins;

  // The start of a message about a key: "job.yaml:14: data.sequence_length", or the bare key.
  std::string locate(std::string_view key) const;
};

enum class JobUse : uint8_t { train, evaluate, show_data };

// Throws an InputError for a missing key, a value out of range or keys that contradict each other.
void validate(const Job& job, JobUse use);

// A job file that reads back as this job, from any folder. Keys that are unset or `auto` are left out.
std::string to_yaml(const Job& job);

}  // namespace strata
