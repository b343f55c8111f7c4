// The readers' requests are served in rounds. Each answer is put together on its way along a tree whose root
// is the reader.

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <set>

#include "core/error.h"
#include "engine/run/engine.h"

namespace strata::engine {
namespace {

// Precedes the parameter's name.
struct Request {
  int64_t reader = 0;
  Range elements;
  size_t name_bytes = 0;
};

// Some runs of a parameter's elements.
struct Answer {
  std::vector<Range> runs;
  std::string values;

  void add(Range run) {
    if (runs.empty() || runs.back().end() != run.first) runs.push_back({run.first, 0});
    runs.back().count += run.count;
  }

  // The values come first, so that they need not move when more are added.
  std::string encode() && { return std::move(values.append(pack(runs)).append(to_message(runs.size()))); }

  static Answer decode(std::string message) {
    const size_t end = message.size() - sizeof(size_t);
    const size_t start = end - from_message<size_t>(std::string_view(message).substr(end)) * sizeof(Range);
    Answer answer = {unpack<Range>(std::string_view(message).substr(start, end - start))};
    message.resize(start);
    answer.values = std::move(message);
    return answer;
  }
};

std::string join_answers(std::string lower, std::string_view higher) {
  Answer all = Answer::decode(std::move(lower));
  const Answer more = Answer::decode(std::string(higher));
  for (const Range run : more.runs) all.add(run);
  all.values += more.values;
  return std::move(all).encode();
}

// `own` is this rank's request, if it has one, and `values` then takes the answer. Gives whether any rank
// had.
bool run_round(Engine& engine, RankGroup& ranks, const std::string& own, std::span<float> values) {
  const std::string all = ranks.all_reduce(
      own, [](std::string lower, std::string_view higher) { return std::move(lower.append(higher)); });
  for (std::string_view left = all; !left.empty();) {
    const auto request = from_message<Request>(left);
    const std::string name(left.substr(sizeof request, request.name_bytes));
    left.remove_prefix(sizeof request + request.name_bytes);

    const bool is_own = request.reader == ranks.rank();
    int64_t filled = 0;
    const auto place = [&](Range run, const void* data) {
      STRATA_CHECK(overlap(run, request.elements) == run);
      std::memcpy(&values[run.first - request.elements.first], data, run.count * sizeof(float));
      filled += run.count;
    };
    Answer answer;
    engine.read({name, request.elements}, [&](int64_t first, std::span<const float> held) {
      if (is_own) return place({first, std::ssize(held)}, held.data());
      answer.add({first, std::ssize(held)});
      answer.values.append(reinterpret_cast<const char*>(held.data()), held.size_bytes());
    });

    std::vector<int> members(ranks.size());
    std::iota(members.begin(), members.end(), 0);
    std::rotate(members.begin(), members.begin() + request.reader, members.end());
    std::string joined = ranks.subset(std::move(members))->reduce(std::move(answer).encode(), join_answers);
    if (!is_own) continue;
    answer = Answer::decode(std::move(joined));
    for (const char* next = answer.values.data(); const Range run : answer.runs)
      place(run, std::exchange(next, next + run.count * sizeof(float)));
    STRATA_CHECK(filled == request.elements.count);
  }
  return !all.empty();
}

void request(Engine& engine, RankGroup& ranks, const models::Parameter& parameter, int64_t first,
             std::span<float> values) {
  const Request header = {ranks.rank(), {first, std::ssize(values)}, parameter.name.size()};
  run_round(engine, ranks, to_message(header) + parameter.name, values);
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
  use(ReadAhead(engine, ranks));
  while (run_round(engine, ranks, "", {})) continue;
}

}  // namespace strata::engine
