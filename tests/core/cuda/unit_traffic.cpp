#include "tests/core/cuda/unit_traffic.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "core/cuda/plugin_loader.h"
#include "core/random.h"
#include "tests/emulator/emulator.h"

namespace strata {
namespace {

// Waits for each op, so that it knows whose kernels have run.
class CountingStream : public Stream {
 public:
  explicit CountingStream(Device& device)
      : device_(device), stream_(device.create_stream(StreamKind::compute)) {
    emulator::take_traffic();  // of making the stream
  }

  void count_into(PassTraffic& pass) { pass_ = &pass; }

  void launch(const Op& op) override {
    make_room_for(op);
    stream_->launch(op);
    count(name_of(op));
  }
  void launch_pair(const Op& first, const Op& second) override {
    make_room_for(first);
    make_room_for(second);
    stream_->launch_pair(first, second);
    count(fmt::format("{} + {}", name_of(first), name_of(second)));
  }
  void launch_adapted_pair(const Op& product, const ops::LoraExpand& adapters,
                           const Op& activation) override {
    for (const Op& op : {product, Op(adapters), activation}) make_room_for(op);
    stream_->launch_adapted_pair(product, adapters, activation);
    count(fmt::format("{} + {} + {}", name_of(product), name_of(adapters), name_of(activation)));
  }
  bool fuses_adapted_pairs() const override { return stream_->fuses_adapted_pairs(); }
  void copy(const std::byte* from, std::byte* to, int64_t bytes) override {
    stream_->copy(from, to, bytes);
    count("copy");
  }
  void set_scratch(std::span<std::byte> scratch) override { stream_->set_scratch(scratch); }
  void record(Event& event) override { stream_->record(event); }
  void wait(const Event& event) override { stream_->wait(event); }
  void synchronize() override { stream_->synchronize(); }

 private:
  void make_room_for(const Op& op) {
    const int64_t bytes = device_.scratch_bytes(op);
    if (scratch_ && std::ssize(scratch_->bytes()) >= bytes) return;
    scratch_ = device_.allocate(Tier::device, bytes);
    set_scratch(scratch_->bytes());
  }

  void count(std::string_view op) {
    synchronize();
    for (const emulator::Traffic& traffic : emulator::take_traffic()) {
      auto row = std::find_if(pass_->begin(), pass_->end(), [&](const KernelTraffic& old) {
        return old.op == op && old.kernel == traffic.name;
      });
      if (row == pass_->end()) row = pass_->insert(row, {std::string(op), traffic.name});
      ++row->launches;
      row->read_bytes += traffic.read_bytes;
      row->written_bytes += traffic.written_bytes;
    }
  }

  Device& device_;
  std::unique_ptr<Arena> scratch_;
  std::unique_ptr<Stream> stream_;
  PassTraffic* pass_ = nullptr;
};

// Only the batch holds real values: no kernel's addresses depend on any other.
class CountedStep {
 public:
  CountedStep(Device& device, const Model& model, const BatchShape& shape)
      : device_(device), model_(model), stream_(device), context_{.stream = &stream_, .shape = shape} {
    bind_batch();
    context_.constants = vector(DType::f32, std::ssize(model.constants(shape.sequence_length)));
    context_.loss = vector(DType::f64, 1);
    context_.input = hidden();
    context_.d_output = hidden();
    context_.output = hidden();
    context_.d_input = hidden();
    for (const ParameterGroup& group : model.groups)
      groups_.push_back(
          {&group, vector(shape.dtype, group.elements()), vector(DType::f32, group.elements())});
  }

  StepTraffic run() {
    STRATA_CHECK(model_.units.size() == 3);
    const Unit &embedding = *model_.units[0], &block = *model_.units[1], &head = *model_.units[2];
    StepTraffic step;
    bind(block, step.block_forward);
    block.forward(context_);
    stream_.count_into(step.block_backward);
    block.backward_input(context_);
    block.backward_weights(context_);

    bind(head, step.head);
    head.forward(context_);

    bind(embedding, step.embedding);  // after the head, which is the first to write a tied matrix's gradient
    embedding.forward(context_);
    embedding.backward_weights(context_);

    const std::vector<int> of_block = block.cost(context_.shape).groups;
    for (int group = 0; group < std::ssize(groups_); ++group) {
      stream_.count_into(std::ranges::count(of_block, group) > 0 ? step.block_update : step.other_update);
      update(groups_[group]);
    }
    return step;
  }

 private:
  Tensor vector(DType dtype, int64_t count) {
    arenas_.push_back(device_.allocate(Tier::device, count * size_of(dtype)));
    return Tensor::vector(arenas_.back()->bytes().data(), dtype, count);
  }

  Tensor hidden() {
    const BatchShape& shape = context_.shape;
    return Tensor::matrix(vector(shape.dtype, shape.tokens * model_.width).data, shape.dtype, shape.tokens,
                          model_.width);
  }

  Tensor integers(const std::vector<int32_t>& values) {
    const Tensor tensor = vector(DType::i32, std::ssize(values));
    std::ranges::copy(values, reinterpret_cast<int32_t*>(emulator::backing(tensor.data)));
    return tensor;
  }

  void bind_batch() {
    const BatchShape& shape = context_.shape;
    std::vector<int32_t> ids, positions;
    for (int32_t token = 0; token < shape.tokens; ++token) {
      ids.push_back(static_cast<int32_t>(random_bits(0, token) % model_.vocabulary_size));
      positions.push_back(static_cast<int32_t>(token % shape.sequence_length));
      if (positions.back() == 0) offsets_.push_back(token);
    }
    offsets_.push_back(static_cast<int32_t>(shape.tokens));
    context_.batch = {.ids = integers(ids),
                      .positions = integers(positions),
                      .targets = integers(ids),
                      .weights = vector(DType::f32, shape.tokens),
                      .documents = {integers(offsets_), offsets_.data(), shape.sequence_length},
                      .real_tokens = shape.tokens};
  }

  void bind(const Unit& unit, PassTraffic& pass) {
    const UnitCost cost = unit.cost(context_.shape);
    bound_.clear();
    for (const int group : cost.groups) {
      bound_.push_back(groups_[group]);
      groups_[group].accumulate = true;  // for its next user
    }
    context_.groups = bound_;
    const auto region = [&](int64_t bytes) { return vector(DType::f32, divide_up(bytes, 4)).data; };
    context_.regions = {region(cost.kept_bytes), region(cost.cheap_bytes), region(cost.pending_bytes),
                        region(cost.workspace_bytes)};
    stream_.count_into(pass);
  }

  // The two ops that the executor launches for a group that lies on the device.
  void update(const BoundGroup& bound) {
    if (bound.group->frozen()) return;
    const int64_t count = bound.group->elements();
    const DType dtype = context_.shape.dtype;
    stream_.launch(ops::Sum{.x = bound.gradients, .squares = true, .total = vector(DType::f64, 1)});
    stream_.launch(ops::AdamW{.gradient = bound.gradients,
                              .master = vector(DType::f32, count),
                              .m = vector(DType::f32, count),
                              .v = vector(DType::f32, count),
                              .working = dtype == DType::bf16 ? vector(dtype, count) : Tensor()});
  }

  Device& device_;
  const Model& model_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::vector<int32_t> offsets_;
  std::vector<BoundGroup> groups_, bound_;
  CountingStream stream_;
  UnitContext context_;
};

}  // namespace

StepTraffic count_step(const Model& model, const BatchShape& shape) {
  emulator::reset({.count_traffic = true, .skip_products = true});
  const std::unique_ptr<Device> device = open_cuda_device({.emulated = true});
  return CountedStep(*device, model, shape).run();
}

}  // namespace strata
