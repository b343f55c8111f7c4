#include "engine/step_time.h"

#include <algorithm>
#include <sstream>

#include "core/file.h"

namespace strata::engine {
namespace {

constexpr int64_t kMostMetricsBytes = int64_t{1} << 20;  // of the file's end

// The median of the last steps, or 0. A run's first step applies no update, and warms everything up.
double measured_step_seconds(const std::filesystem::path& path) {
  const File file = File::open(path);
  std::string text(std::min(file.size(), kMostMetricsBytes), ' ');
  file.read_at(file.size() - std::ssize(text), text.data(), std::ssize(text));
  std::istringstream lines(text.substr(text.find('\n') + 1));
  std::vector<double> seconds;
  for (std::string line; std::getline(lines, line);) {
    const Json row = Json::parse(line, path.string());
    if (const Json* step = row.find("step_seconds"); step != nullptr && step->real() != nullptr)
      seconds.push_back(*step->real());
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds.empty() ? 0 : seconds[seconds.size() / 2];
}

}  // namespace

// The run is over and saved, so nothing that goes wrong here fails it.
void report_step_time(PreparedJob& prepared, Ranks& ranks) {
  try {
    const std::optional<double> predicted = prepared.predict_step();
    if (!predicted || !ranks.is_first()) return;
    const double measured = measured_step_seconds(prepared.job().output / "metrics.jsonl");
    if (measured == 0) return;
    ranks.reporter().fact("step time", fmt::format("predicted {:.3g} s, measured {:.3g} s ({:+.0f}%)",
                                                   *predicted, measured, 100 * (measured / *predicted - 1)));
  } catch (const Error& error) {
    ranks.reporter().notice(fmt::format("The step time was not predicted. {}", error.what()));
  }
}

}  // namespace strata::engine
