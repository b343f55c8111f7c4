#include "engine/loader.h"

#include <algorithm>

#include "core/parallel_for.h"

namespace strata::engine {
namespace {

// They wait for a file server far more than they compute.
constexpr int64_t kMostReadingThreads = 8, kSamplesPerThread = 4;

}  // namespace

Loader::Loader(const SampleOrder& order, const planner::CompiledPlan& plan, RankGroup& ranks)
    : order_(order),
      plan_(plan.plan),
      ranks_(ranks),
      is_own_(plan_.micro_batches),
      is_counted_(plan_.micro_batches) {
  const bool counts = plan.rank_plan().tensor_index() == 0;
  for (const Program& program : plan.programs) {
    for (const Action& action : program.actions) {
      if (action.kind == ActionKind::stage) is_own_[action.micro_batch] = true;
      if (counts && &program == &plan.programs.front() && action.kind == ActionKind::forward &&
          action.unit == 0)
        is_counted_[action.micro_batch] = true;
    }
  }
}

std::vector<Range> Loader::cut(int64_t samples) const {
  std::vector<Range> micro_batches;
  Range last;
  for (const int64_t count : cut_batch(plan_.layout, samples, plan_.micro_batches))
    last = micro_batches.emplace_back(Range{last.end(), count});
  return micro_batches;
}

void Loader::fill(Range samples, std::vector<Sequence>& sequences) const {
  sequences.resize(samples.count);
  std::vector<int64_t> own;
  for (size_t number = 0; const Range micro_batch : cut(samples.count)) {
    for (int64_t sample = micro_batch.first; sample < micro_batch.end(); ++sample) {
      if (is_own_[number]) own.push_back(sample);
      if (!is_own_[number]) sequences[sample] = {};
    }
    ++number;
  }
  parallel_for(
      std::ssize(own),
      static_cast<int>(std::clamp<int64_t>(std::ssize(own) / kSamplesPerThread, 1, kMostReadingThreads)),
      [&](int64_t i) { order_.read(samples.first + own[i], sequences[own[i]]); });
}

void Loader::prefetch(Range samples) {
  prefetching_ = {};
  prefetched_ = samples;
  try {
    prefetching_ = std::async(std::launch::async, [this, samples] { fill(samples, next_); });
  } catch (const std::system_error&) {
    return;  // without a thread to spare, `read` does the work
  }
}

Loader::Batch Loader::read(Range samples) {
  std::string loss;
  try {
    if (prefetching_.valid() && prefetched_ == samples) {
      prefetching_.get();
      std::swap(current_, next_);
    } else {
      fill(samples, current_);
    }
  } catch (const data::DataLostError& error) {
    loss = error.what();
  }

  struct News {
    BatchTotals totals;
    int64_t samples = 0;  // that were counted; negative after a loss
  } own;
  for (size_t number = 0; const Range micro_batch : cut(samples.count)) {
    if (!loss.empty() || !is_counted_[number++]) continue;
    own.totals =
        own.totals + BatchTotals::of(std::span(current_).subspan(micro_batch.first, micro_batch.count));
    own.samples += micro_batch.count;
  }
  if (!loss.empty()) own.samples = -samples.count - 1;
  const News all = ranks_.combine(own, [](const News& some, const News& others) {
    return News{some.totals + others.totals, some.samples + others.samples};
  });
  if (all.samples < 0) throw Shared<data::DataLostError>("{}", ranks_.first_given(loss));
  STRATA_CHECK(all.samples == samples.count);
  return {current_, all.totals};
}

}  // namespace strata::engine
