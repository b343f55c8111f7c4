// kernel_times JOB.yaml [KEY=VALUE...]: trains the job, and prints where the time of a steady step goes.

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "benchmarks/harness.h"
#include "core/communicator.h"
#include "core/error.h"
#include "engine/commands.h"
#include "engine/setup/inputs.h"
#include "engine/setup/open_device.h"
#include "launcher/job_file.h"

namespace strata {
namespace {

// What one launch does, in its own terms: products count operations, and the rest the bytes they must move.
struct Work {
  std::string shape;
  double flops = 0;
  double bytes = 0;
};

Work product(const ConstTensor& x, int64_t outputs) {
  return {fmt::format("{} x {} x {}", x.rows, x.columns, outputs),
          2.0 * static_cast<double>(x.elements() * outputs)};
}

Work product(int64_t rows, const ops::LoraMatrices& matrices) {
  int64_t elements = 0;
  for (const ops::LoraMatrices::Matrix& matrix : matrices.all()) elements += matrix.weight.elements();
  return {fmt::format("{} x {} weights", rows, elements), 2.0 * static_cast<double>(rows * elements)};
}

Work attention(const ops::Documents& documents, int64_t width, double products) {
  double pairs = 0;
  for (int64_t i = 0; i < documents.count(); ++i) {
    const double length = documents.host_offsets[i + 1] - documents.host_offsets[i];
    pairs += length * length / 2;
  }
  return {.flops = 2 * products * pairs * static_cast<double>(width)};
}

Work delta_rule(const ops::DeltaShape& shape, int64_t tokens, double passes) {
  return {.flops = passes * static_cast<double>(tokens) * shape.flops_per_token()};
}

Work traffic(std::initializer_list<ConstTensor> passes) {
  Work work;
  for (const ConstTensor& pass : passes)
    work.bytes += static_cast<double>(pass.elements() * size_of(pass.dtype));
  return work;
}

struct WorkOf {
  Work operator()(const ops::Linear& op) const { return product(op.x, op.y.columns); }
  Work operator()(const ops::LinearBackwardInput& op) const { return product(op.dx, op.dy.columns); }
  Work operator()(const ops::LinearBackwardWeights& op) const { return product(op.x, op.dy.columns); }
  Work operator()(const ops::Fp8Product& op) const { return product(op.a, op.y.columns); }
  Work operator()(const ops::Fp8Cast& op) const { return traffic({op.x, op.y, op.transposed}); }
  Work operator()(const ops::RowMaxima& op) const { return traffic({op.x}); }
  Work operator()(const ops::LoraShrink& op) const { return product(op.x.rows, op.matrices); }
  Work operator()(const ops::LoraExpand& op) const { return product(op.y.rows, op.matrices); }
  Work operator()(const ops::Attention& op) const { return attention(op.documents, op.q.columns, 2); }
  Work operator()(const ops::AttentionBackward& op) const { return attention(op.documents, op.q.columns, 4); }
  Work operator()(const ops::GatedDelta& op) const { return delta_rule(op.shape, op.y.rows, 1); }
  Work operator()(const ops::GatedDeltaBackward& op) const { return delta_rule(op.shape, op.dy.rows, 2); }
  Work operator()(const ops::Convolution& op) const { return traffic({op.x, op.y}); }
  Work operator()(const ops::ConvolutionBackward& op) const { return traffic({op.x, op.dy, op.dx}); }
  Work operator()(const ops::Norm& op) const { return traffic({op.x, op.y}); }
  Work operator()(const ops::NormBackward& op) const { return traffic({op.x, op.dy, op.dresidual, op.dx}); }
  Work operator()(const ops::Rope& op) const { return traffic({op.x, op.x}); }
  Work operator()(const ops::Activation& op) const { return traffic({op.x, op.y}); }
  Work operator()(const ops::ActivationBackward& op) const { return traffic({op.x, op.dy, op.dx}); }
  Work operator()(const ops::CrossEntropy& op) const { return traffic({op.logits, op.logits}); }
  Work operator()(const ops::Sum& op) const { return traffic({op.x}); }
  Work operator()(const ops::AdamW& op) const {
    return traffic({op.gradient, op.master, op.master, op.m, op.m, op.v, op.v, op.working});
  }
  Work operator()(const auto& /*op*/) const { return {}; }
};

// Adds up the launches of every step but the first two, which warm caches.
class Profile : public engine::Observer {
 public:
  explicit Profile(Device& device) : device_(device) {}

  // Times what `queue` puts on the stream, as the work of `op`.
  void measure(Stream& stream, const Op& op, std::string_view suffix, const auto& queue) {
    if (used_ == launches_.size())
      launches_.push_back({device_.create_event(Timing::timed), device_.create_event(Timing::timed)});
    Launch& launch = launches_[used_++];
    launch.name = fmt::format("{}{}", name_of(op), suffix);
    launch.work = std::visit(WorkOf(), op);
    stream.record(*launch.start);
    queue();
    stream.record(*launch.end);
  }

  void fact(std::string_view topic, std::string_view text) override { fmt::print("{}: {}\n", topic, text); }

  void step_finished(const engine::StepMetrics& metrics) override {
    const size_t count = std::exchange(used_, 0);
    if (metrics.step <= 2) return;
    ++steps_;
    seconds_ += metrics.step_seconds;
    for (const Launch& launch : std::span(launches_).first(count)) {
      launch.end->synchronize();
      Row& row = rows_[fmt::format("{} {}", launch.name, launch.work.shape)];
      ++row.calls;
      row.seconds += launch.end->seconds_since(*launch.start);
      row.flops += launch.work.flops;
      row.bytes += launch.work.bytes;
    }
  }

  void print() const {
    if (steps_ == 0) throw InputError("The job must have at least 3 steps.");
    std::vector<std::pair<std::string, Row>> rows(rows_.begin(), rows_.end());
    std::sort(rows.begin(), rows.end(),
              [](const auto& a, const auto& b) { return a.second.seconds > b.second.seconds; });
    fmt::print(
        "\n| Kernel (tokens x inputs x outputs) | Calls | ms a step | Share | Rate "
        "|\n|---|---:|---:|---:|---:|\n");
    double idle = seconds_;
    for (const auto& [name, row] : rows) {
      const double amount = (row.flops + row.bytes) / 1e9;
      fmt::print("| {} | {} | {:.2f} | {:.1f}% | {} |\n", name, row.calls / steps_,
                 1e3 * row.seconds / steps_, 100 * row.seconds / seconds_,
                 amount == 0
                     ? ""
                     : fmt::format("{:.0f} {}", amount / row.seconds, row.flops > 0 ? "GFLOP/s" : "GB/s"));
      idle -= row.seconds;
    }
    fmt::print("| between kernels | | {:.2f} | {:.1f}% | |\n| step | | {:.2f} | | |\n", 1e3 * idle / steps_,
               100 * idle / seconds_, 1e3 * seconds_ / steps_);
  }

 private:
  struct Launch {
    std::unique_ptr<Event> start, end;
    std::string name;
    Work work;
  };
  struct Row {
    double calls = 0, seconds = 0, flops = 0, bytes = 0;
  };

  Device& device_;
  std::vector<Launch> launches_;
  size_t used_ = 0;
  std::map<std::string, Row> rows_;
  double steps_ = 0;
  double seconds_ = 0;
};

class TimedStream : public Stream {
 public:
  TimedStream(std::unique_ptr<Stream> stream, Profile& profile)
      : stream_(std::move(stream)), profile_(profile) {}

  void launch(const Op& op) override {
    profile_.measure(*stream_, op, "", [&] { stream_->launch(op); });
  }
  void launch_pair(const Op& first, const Op& second) override {
    profile_.measure(*stream_, first, fmt::format(" with {}", name_of(second)),
                     [&] { stream_->launch_pair(first, second); });
  }
  void launch_adapted_pair(const Op& product, const ops::LoraExpand& adapters,
                           const Op& activation) override {
    profile_.measure(*stream_, product, fmt::format(" with lora_expand and {}", name_of(activation)),
                     [&] { stream_->launch_adapted_pair(product, adapters, activation); });
  }
  bool fuses_adapted_pairs() const override { return stream_->fuses_adapted_pairs(); }
  void set_scratch(std::span<std::byte> scratch) override { stream_->set_scratch(scratch); }
  void copy(const std::byte* from, std::byte* to, int64_t bytes) override { stream_->copy(from, to, bytes); }
  void record(Event& event) override { stream_->record(event); }
  void wait(const Event& event) override { stream_->wait(event); }
  void synchronize() override { stream_->synchronize(); }

 private:
  std::unique_ptr<Stream> stream_;
  Profile& profile_;
};

class TimedDevice : public Device {
 public:
  TimedDevice(Device& device, Profile& profile) : device_(device), profile_(profile) {}

  const DeviceInfo& info() const override { return device_.info(); }
  std::unique_ptr<Arena> allocate(Tier tier, int64_t bytes) override { return device_.allocate(tier, bytes); }
  std::unique_ptr<Arena> adopt(std::span<std::byte> pages) override { return device_.adopt(pages); }
  std::unique_ptr<Event> create_event(Timing timing) override { return device_.create_event(timing); }
  int64_t scratch_bytes(const Op& op) override { return device_.scratch_bytes(op); }
  std::string prepare(const Op& op) override { return device_.prepare(op); }

  std::unique_ptr<Stream> create_stream(StreamKind kind) override {
    std::unique_ptr<Stream> stream = device_.create_stream(kind);
    if (kind != StreamKind::compute) return stream;
    return std::make_unique<TimedStream>(std::move(stream), profile_);
  }

  std::unique_ptr<Communicator> connect(std::unique_ptr<RankGroup> group) override {
    return device_.connect(std::move(group));
  }

  std::string describe_attention(const ops::AttentionShape& shape, DType dtype) override {
    return device_.describe_attention(shape, dtype);
  }

 private:
  Device& device_;
  Profile& profile_;
};

void profile_job(const std::vector<std::string>& words) {
  if (words.empty()) throw InputError("Usage: kernel_times JOB.yaml [KEY=VALUE...]");
  Job job = launcher::read_job(words.front(), {words.begin() + 1, words.end()});
  job.data.eval.clear();
  job.train.eval_every = 0;
  job.export_.at_end = false;

  engine::Environment environment = engine::Environment::from_process();
  Reporter quiet;
  Ranks alone(nullptr, quiet);
  const engine::RankDevice opened(job, Purpose::train, environment, alone);
  Profile profile(opened.device());
  TimedDevice timed(opened.device(), profile);
  environment.device = &timed;
  train(job, environment, profile);
  profile.print();
}

}  // namespace
}  // namespace strata

int main(int argc, char** argv) {
  return strata::exit_status_of([&] { strata::profile_job({argv + 1, argv + argc}); });
}
