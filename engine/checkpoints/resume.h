#pragma once

#include <optional>

#include "checkpoint/search.h"
#include "core/ranks.h"
#include "engine/run/engine.h"
#include "engine/setup/samples.h"

namespace strata::engine {

// Which checkpoint a job goes on from, if any. All ranks make the same calls.
class Resume {
 public:
  // Keeps references to `job` and `ranks`. Reads no state, and writes nothing.
  Resume(const Job& job, const checkpoint::Storage& storage, Ranks& ranks);

  // Null at a fresh start. It changes if `restore` finds damage.
  const checkpoint::Manifest* manifest() { return search_ ? search_->current() : nullptr; }

  // Whether it is a step of the run in this folder, rather than of another.
  bool continues_run() const { return continues_run_; }

  // Refuses the checkpoint if the model, tokenizer or data differ, unless the job allows that.
  void check(const checkpoint::Identity& identity, const Model& model);

  // Fills the engine from the newest checkpoint that proves sound. Calls `on_fallback` whenever `manifest`
  // has become an earlier one.
  void restore(Engine& engine, const std::function<void()>& on_fallback);

  // Tells the user what differs from the checkpoint's job, and gives the keys among that for events.jsonl.
  Json::Array mention_changes(const checkpoint::Identity& identity,
                              const std::vector<checkpoint::SavedSetting>& settings);

 private:
  void choose_named(const checkpoint::Storage& storage);

  const Job& job_;
  Ranks& ranks_;
  std::optional<checkpoint::Search> search_;
  bool continues_run_ = true;
};

// These two tell where a run stands in its data when it goes on from a checkpoint, whose job may have been
// another.

// The order that the checkpoint's run read its data in. Format 1 does not record one, so there it is rebuilt
// from the saved job; it has no sources if that job's files have changed or gone.
checkpoint::DataOrder order_of(const checkpoint::Manifest& saved, bool has_same_data, const Job& job,
                               const Samples& data, const ModelInputs& inputs,
                               const Environment& environment);

// The checkpoint's progress, as this job goes on from it. `data` has been told the order.
checkpoint::Progress progress_from(const checkpoint::Manifest& saved, bool has_same_data, const Job& job,
                                   const Samples& data);

}  // namespace strata::engine
