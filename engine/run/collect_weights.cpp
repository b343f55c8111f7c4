#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "core/error.h"
#include "engine/run/engine.h"

namespace strata::engine {
namespace {

// A request is a Range and a parameter's name, or empty for the end. An answer is any number of Ranges, each
// followed by its values.

void append(std::string& message, const void* data, size_t bytes) {
  message.append(static_cast<const char*>(data), bytes);
}

Range take_range(std::string_view& message) {
  Range range;
  std::memcpy(&range, message.data(), sizeof range);
  message.remove_prefix(sizeof range);
  return range;
}

void answer_requests(Engine& engine, RankGroup& ranks) {
  for (std::string text; !(text = ranks.all_gather("").front()).empty();) {
    std::string_view request = text;
    const Range wanted = take_range(request);
    std::string answer;
    engine.read({std::string(request), wanted}, [&](int64_t first, std::span<const float> values) {
      const Range run = {first, std::ssize(values)};
      append(answer, &run, sizeof run);
      append(answer, values.data(), values.size_bytes());
    });
    ranks.gather(answer);
  }
}

void request(Engine& engine, RankGroup& ranks, const models::Parameter& parameter, int64_t first,
             std::span<float> values) {
  const Range wanted = {first, std::ssize(values)};
  std::string text;
  append(text, &wanted, sizeof wanted);
  ranks.all_gather(text + parameter.name);

  int64_t filled = 0;
  const auto place = [&](Range run, const void* data) {
    STRATA_CHECK(overlap(run, wanted) == run);
    std::memcpy(&values[run.first - first], data, run.count * sizeof(float));
    filled += run.count;
  };
  engine.read({parameter.name, wanted}, [&](int64_t start, std::span<const float> own) {
    place({start, std::ssize(own)}, own.data());
  });
  for (std::string_view answer : ranks.gather("")) {
    while (!answer.empty()) {
      const Range run = take_range(answer);
      place(run, answer.data());
      answer.remove_prefix(run.count * sizeof(float));
    }
  }
  STRATA_CHECK(filled == wanted.count);
}

// Each request is a collective, so it asks for more than the next read needs. It asks for more still of a
// parameter that several groups share, since on NVMe it then loads a chunk of each.
class ReadAhead {
 public:
  ReadAhead(Engine& engine, RankGroup& ranks) : engine_(engine), ranks_(ranks) {
    for (const models::ParameterGroup& group : engine.model().groups) {
      for (const auto& member : group.members()) groups_[member.piece.parameter.name].insert(&group);
    }
  }

  void operator()(const models::Parameter& parameter, int64_t first, std::span<float> values) {
    const int64_t groups =
        std::max<int64_t>(std::ssize(groups_[parameter.name]), 1);  // others have some experts
    const int64_t ahead = std::min<int64_t>(groups, 8) * (int64_t{4} << 20);
    const Range wanted = {first, std::ssize(values)};
    if ((ranks_.size() == 1 && groups == 1) || wanted.count >= ahead)
      return request(engine_, ranks_, parameter, first, values);
    if (parameter.name != name_ || overlap(wanted, held_) != wanted) {
      name_ = parameter.name;
      held_ = overlap({first, ahead}, {0, parameter.elements()});
      values_.resize(held_.count);
      request(engine_, ranks_, parameter, first, values_);
    }
    std::copy_n(values_.begin() + (first - held_.first), wanted.count, values.begin());
  }

 private:
  Engine& engine_;
  RankGroup& ranks_;
  std::map<std::string, std::set<const models::ParameterGroup*>> groups_;  // by parameter
  std::string name_;
  Range held_;
  std::vector<float> values_;
};

}  // namespace

void collect_weights(Engine& engine, RankGroup& ranks,
                     const std::function<void(const models::ReadParameter&)>& use) {
  engine.finish_updates();
  if (ranks.rank() != 0) return answer_requests(engine, ranks);
  use(ReadAhead(engine, ranks));
  ranks.all_gather("");
}

}  // namespace strata::engine
