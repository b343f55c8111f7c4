#pragma once

#include "engine/checkpoints/saves.h"
#include "engine/commands.h"
#include "engine/folder/run_folder.h"
#include "engine/recovery/health.h"
#include "engine/recovery/speed_watch.h"
#include "engine/recovery/stop_requests.h"
#include "engine/run_length.h"
#include "engine/setup/prepared_job.h"
#include "engine/watch/dashboards.h"

namespace strata::engine {

// What the steps of a run work with.
struct LoopParts {
  const PreparedJob& prepared;
  const RunLength& length;
  Samples& data;
  const std::vector<HeldOutSet>& held_out;
  Engine& engine;
  Saves& saves;
  StopRequests& stop_requests;
  SpeedWatch& speeds;
  RunFolder* folder;  // only on the first rank, as is the next
  Dashboards* dashboards;
  Ranks& ranks;
  Observer& observer;
};

// Why the steps ended, if not with the last.
struct Halt {
  static constexpr std::string_view kReplan = "recovery.replan";  // as a request: the run goes on at once

  checkpoint::Progress done;
  std::string request;  // what asked for a stop
  std::optional<Rollback> rollback;
  bool ends_phase = false;
};

// Takes the steps of one phase, after those that are `done`. A save may still be under way.
Halt run_steps(const LoopParts& parts, const checkpoint::Progress& done);

// One pass over held-out data, unless `gives_up` says so before some batch.
std::optional<Evaluation> evaluate_on(Engine& engine, const PreparedJob& prepared,
                                      const std::vector<HeldOutSet>& sets, RankGroup& ranks,
                                      const std::function<bool()>& gives_up = {});

}  // namespace strata::engine
