#pragma once

// What the planner chooses. It mirrors the keys of a job.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/order.h"
#include "core/recompute.h"

namespace strata::planner {

// Which of the tiers that the job leaves `auto` may leave the device, for the fastest place where they fit.
enum class Offloading : uint8_t { none, optimizer, state, all };

// What is chosen once for all stages.
struct Settings {
  int zero = 0;
  int shard_group = 0;  // in ranks; 0: a stage's all
  int expert = 1;
  bool sequence = true;
  Order order = Order::one_f_one_b;
  int virtual_stages = 1;
  int wave = 1;  // in round-robin order, 0 is the one that rotation_waves finds best
  int64_t micro_batch = 1;
  Recompute recompute = Recompute::none;

  Offloading offloading = Offloading::none;

  bool offloads() const { return offloading != Offloading::none; }
  auto operator<=>(const Settings&) const = default;
};

// Where memory allows, a stage's last blocks recompute less than Settings::recompute.
struct Spared {
  int blocks = 0;
  Recompute recompute = Recompute::none;

  auto operator<=>(const Spared&) const = default;
};

struct Choice {
  struct Stage {
    int layers = -1;           // -1 only where a job leaves them open
    std::vector<int> workers;  // places among the cluster's
    int tensor = 1;
    std::vector<int64_t> batch_shares;  // for each replica
    std::vector<int64_t> state_shares;  // for each worker
    Spared spared;
  };

  std::vector<Stage> stages;
  Settings settings;

  int spared_blocks() const;

  // The workers in use, in the cluster's order, which is that of their ranks.
  std::vector<int> workers_by_rank() const;

  // For sending it to other ranks.
  std::string to_bytes() const;
  static Choice from_bytes(std::string_view bytes);
};

// The keys that the job fixes.
struct Given {
  std::optional<int> data, tensor, pipeline, expert, zero, shard_group, virtual_stages, wave;
  std::optional<bool> sequence;
  std::optional<Order> order;
  std::optional<int64_t> micro_batch;
  std::optional<Recompute> recompute;
  std::vector<Choice::Stage> stages;

  bool has_layout() const { return !stages.empty() || (data && tensor && pipeline); }

  // Whether even layouts and single cards are among the choices.
  bool has_rivals() const { return !has_layout() && order != Order::round_robin; }

  bool allows(const Settings& settings) const;
};

}  // namespace strata::planner
