#include "models/dry_run.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/communicator.h"
#include "models/batch_layout.h"

namespace strata::models {
namespace {

template <typename... Views>
double bytes_of(const Views&... views) {
  return (static_cast<double>(views.elements() * size_of(views.dtype)) + ...);
}

template <typename... Views>
Work pass_over(const Views&... views) {
  return {.bytes = bytes_of(views...)};
}

Work product(ConstTensor rows, ConstTensor matrix, double bytes) {
  return {Work::Kind::product, 2.0 * static_cast<double>(rows.rows) * static_cast<double>(matrix.elements()),
          bytes};
}

Work lora_product(const ops::LoraMatrices& matrices, ConstTensor wide, ConstTensor narrow) {
  Work all = {.kind = Work::Kind::product, .bytes = bytes_of(narrow)};
  for (const ops::LoraMatrices::Matrix& matrix : matrices.all()) {
    all.flops += product(wide, matrix.weight, 0).flops;
    all.bytes += bytes_of(matrix.weight) + bytes_of(wide.slice_columns(matrix.wide));
  }
  return all;
}

// `products` is how many of the size of the scores it takes.
template <typename Attention>
Work attention(Work::Kind kind, const Attention& op, double products, double bytes) {
  const auto length = static_cast<double>(op.documents.max_length);
  const double window = op.shape.window > 0 ? std::min(static_cast<double>(op.shape.window), length) : length;
  const double mean_keys = window * (1 - window / (2 * length));
  return {kind, 2 * products * mean_keys * static_cast<double>(op.q.elements()), bytes,
          static_cast<double>(op.q.rows * op.shape.heads * size_of(op.q.dtype)) * length};
}

// In chunks it is made of small products, as attention is, and is timed at the same rates.
template <typename Delta>
Work delta_rule(Work::Kind kind, const Delta& op, double passes) {
  return {kind, passes * static_cast<double>(op.in.v.rows) * op.shape.flops_per_token(),
          passes * bytes_of(op.in.q, op.in.k, op.in.v, op.in.v)};
}

// What an even router makes an op touch of a matrix of rows.
double bytes_of_rows(const ops::ExpertRows& rows, ConstTensor matrix) {
  return bytes_of(matrix.slice_rows(0, matrix.empty() ? 0 : rows.expected));
}

// It passes over the experts' matrices so many times, unless it has no rows.
Work grouped_product(const ops::ExpertRows& rows, ConstTensor matrices, int passes, ConstTensor a,
                     ConstTensor b) {
  if (rows.expected == 0) return {};
  const int64_t elements = matrices.elements() / rows.experts();
  return {Work::Kind::product, 2.0 * static_cast<double>(rows.expected) * static_cast<double>(elements),
          passes * bytes_of(matrices) + bytes_of_rows(rows, a) + bytes_of_rows(rows, b)};
}

// It has no default, so that a new kernel does not compile until it is weighed.
struct Weigher {
  Work operator()(const ops::Linear& op) const {
    return product(op.x, op.weight, bytes_of(op.x, op.weight, op.residual, op.y));
  }
  Work operator()(const ops::LinearBackwardInput& op) const {
    return product(op.dy, op.weight, bytes_of(op.dy, op.weight, op.accumulate ? op.dx : Tensor{}, op.dx));
  }
  Work operator()(const ops::LinearBackwardWeights& op) const {
    return product(op.dy, op.dweight, bytes_of(op.dy, op.x, op.dweight, op.dweight));
  }
  Work operator()(const ops::Fp8Product& op) const {
    Work work = product(op.a, op.b, bytes_of(op.a, op.b, op.addend, op.y));
    work.is_fp8 = true;
    return work;
  }
  Work operator()(const ops::Fp8Cast& op) const {
    return op.y.empty() && op.transposed.empty() ? pass_over(op.maxima)
                                                 : pass_over(op.x, op.y, op.transposed);
  }
  Work operator()(const ops::RowMaxima& op) const { return pass_over(op.x); }
  Work operator()(const ops::SumColumns& op) const { return pass_over(op.x); }
  Work operator()(const ops::LoraShrink& op) const { return lora_product(op.matrices, op.x, op.narrow); }
  Work operator()(const ops::LoraExpand& op) const { return lora_product(op.matrices, op.y, op.narrow); }
  Work operator()(const ops::Attention& op) const {
    return attention(Work::Kind::attention, op, 2, bytes_of(op.q, op.k, op.v, op.y));
  }
  Work operator()(const ops::AttentionBackward& op) const {
    return attention(Work::Kind::attention_backward, op, 5, 2 * bytes_of(op.q, op.k, op.v, op.y));
  }
  Work operator()(const ops::Norm& op) const { return pass_over(op.x, op.y); }
  Work operator()(const ops::NormBackward& op) const { return pass_over(op.x, op.dy, op.dresidual, op.dx); }
  Work operator()(const ops::Rope& op) const { return pass_over(op.x, op.x); }
  Work operator()(const ops::Activation& op) const { return pass_over(op.x, op.factor, op.y); }
  Work operator()(const ops::ActivationBackward& op) const {
    return pass_over(op.x, op.factor, op.dy, op.dx, op.dfactor);
  }
  Work operator()(const ops::SoftCap& op) const { return pass_over(op.y, op.y); }
  Work operator()(const ops::Convolution& op) const { return pass_over(op.x, op.y); }
  Work operator()(const ops::ConvolutionBackward& op) const { return pass_over(op.x, op.dy, op.dx); }
  Work operator()(const ops::GatedDelta& op) const { return delta_rule(Work::Kind::attention, op, 1); }
  Work operator()(const ops::GatedDeltaBackward& op) const {
    return delta_rule(Work::Kind::attention_backward, op, 3);
  }
  Work operator()(const ops::Embedding& op) const { return pass_over(op.y, op.y); }
  Work operator()(const ops::EmbeddingBackward& op) const { return pass_over(op.dy, op.dy, op.dy); }
  Work operator()(const ops::CrossEntropy& op) const { return pass_over(op.logits, op.logits, op.logits); }
  Work operator()(const ops::SoftmaxPart& op) const { return pass_over(op.logits); }
  Work operator()(const ops::CrossEntropyPart& op) const { return pass_over(op.logits, op.logits); }
  Work operator()(const ops::Sum& op) const { return pass_over(op.x); }
  Work operator()(const ops::Convert& op) const { return pass_over(op.x, op.y); }
  Work operator()(const ops::Add& op) const { return pass_over(op.x, op.y, op.y); }
  Work operator()(const ops::Scale& op) const { return pass_over(op.y, op.y); }
  Work operator()(const ops::Zero& op) const { return pass_over(op.y); }
  Work operator()(const ops::CachedAttention& op) const { return pass_over(op.q, op.k, op.v, op.y); }
  Work operator()(const ops::RepeatHeads& op) const { return pass_over(op.shared, op.heads); }
  Work operator()(const ops::Route& op) const { return pass_over(op.in.logits, op.experts, op.weights); }
  Work operator()(const ops::RouteBackward& op) const {
    return pass_over(op.in.logits, op.d_weights, op.d_logits);
  }
  Work operator()(const ops::Balance& op) const { return pass_over(op.counts, op.frequencies, op.bias); }
  Work operator()(const ops::SortRoutes& op) const { return pass_over(op.experts, op.experts, op.rows); }
  Work operator()(const ops::GroupedLinear& op) const {
    return grouped_product(op.rows, op.weight, 1, op.x, op.y);
  }
  Work operator()(const ops::GroupedLinearBackwardWeights& op) const {
    return grouped_product(op.rows, op.dweight, 2, op.dy, op.x);
  }
  Work operator()(const ops::ExpertActivation& op) const { return {.bytes = bytes_of_rows(op.rows, op.y)}; }
  Work operator()(const ops::ExpertActivationBackward& op) const {
    return {.bytes = 2 * bytes_of_rows(op.rows, op.x)};
  }
  Work operator()(const ops::CombineRoutes& op) const {
    if (op.rows.expected == 0) return {};
    const double tokens =
        op.accumulate ? 2 * std::min(bytes_of(op.y), bytes_of_rows(op.rows, op.y)) : bytes_of(op.y);
    return {.bytes = bytes_of_rows(op.rows, op.x) + tokens};
  }
  Work operator()(const ops::ScaleRows& op) const { return pass_over(op.x, op.other, op.y); }
  Work operator()(const ops::Compress& op) const { return pass_over(op.x, op.terms, op.message); }
  Work operator()(const ops::SumCompressed& op) const { return pass_over(op.x, op.terms, op.messages, op.y); }
  Work operator()(const ops::AdamW& op) const {
    return pass_over(op.gradient, op.master, op.master, op.m, op.m, op.v, op.v, op.working);
  }
};

// An expert's rows vary about their mean, so its last tile is half empty on average.
Work work_in(const ExpertSetting& setting, Op op) {
  const auto drop_padding = [&](auto& each) {
    if constexpr (requires { each.rows.expected; })
      each.rows.expected = std::llround(std::ceil(setting.filled * static_cast<double>(each.rows.expected)));
  };
  std::visit(drop_padding, op);
  Work work = work_of(op);
  if (const auto* grouped = std::get_if<ops::GroupedLinear>(&op); grouped != nullptr && work.flops > 0) {
    const double rows =
        static_cast<double>(grouped->rows.expected) / static_cast<double>(grouped->rows.experts());
    const auto tile = static_cast<double>(setting.tile_rows);
    work.flops *= std::max(rows + tile / 2, tile * std::min(rows, 1.0)) / rows;
  }
  return work;
}

// A GPU writes a quantized weight out before its product. A CPU takes about as long to expand it in its
// caches.
std::optional<Work> expansion_before(const Op& op) {
  const auto weigh = [](const auto& each) -> std::optional<Work> {
    if constexpr (requires { each.quantized; }) {
      if constexpr (requires { each.rows.expected; }) {
        if (each.rows.expected == 0) return std::nullopt;
      }
      if (!each.quantized.empty()) {
        const int64_t records_bytes = each.weight.rows / each.quantized.rows() * each.quantized.bytes();
        return Work{.bytes = static_cast<double>(records_bytes) + bytes_of(each.weight)};
      }
    }
    return std::nullopt;
  };
  return std::visit(weigh, op);
}

struct NotingStream : Stream {
  void launch(const Op& op) override {
    if (const std::optional<Work> expansion = expansion_before(op))
      noted.emplace_back(*expansion).beside = beside;
    noted.push_back(work_in(experts, op));
    noted.back().beside = beside;
    if (on_kernel) on_kernel(op);
    if (on_side_kernel && beside >= 0) on_side_kernel(op);
  }
  // A product's activation can run in its shadow, and maxima cost the kernel that writes their matrix
  // nothing.
  void launch_pair(const Op& first, const Op& second) override {
    launch(first);
    launch(second);
    if (std::holds_alternative<ops::RowMaxima>(second)) return noted.pop_back();
    Work& before = *(noted.end() - 2);
    if (before.kind != Work::Kind::product || noted.back().kind != Work::Kind::pass ||
        std::holds_alternative<ops::CombineRoutes>(second))
      return;
    before.bytes += noted.back().bytes;
    noted.pop_back();
  }
  void copy(const std::byte* /*from*/, std::byte* /*to*/, int64_t bytes) override {
    noted.push_back({.bytes = 2 * static_cast<double>(bytes)});
  }
  void set_scratch(std::span<std::byte> /*scratch*/) override {}
  void record(Event& /*event*/) override {}
  void wait(const Event& /*event*/) override {}
  void synchronize() override {}

  std::function<void(const Op&)> on_kernel, on_side_kernel;
  ExpertSetting experts;
  std::vector<Work> noted;
  int beside = -1;
};

struct NotingSide : SideStream {
  explicit NotingSide(NotingStream& stream) : own(stream) {}

  Stream& stream() override { return own; }
  void mark_next(int /*count*/) override {
    first = static_cast<int>(std::ranges::count_if(own.noted, &Work::is_collective));
  }
  void collective_starts() override {}
  void follow(int mark) override { own.beside = first + mark; }
  void join() override { own.beside = -1; }

  NotingStream& own;
  int first = 0;  // of the marked collectives, among those of their call
};

// A group that has only a size.
struct NoRanks : RankGroup {
  NoRanks(int index, int degree) : RankGroup(index, std::vector<int>(degree), 1) {}
  std::unique_ptr<RankGroup> split(int /*colour*/, int /*key*/) override { return {}; }
  void transfer(std::span<const Send> /*sends*/, std::span<const Receive> /*receives*/,
                std::string_view /*purpose*/) override {}
  void transfer_control(std::span<const Send> /*sends*/, std::span<const Receive> /*receives*/,
                        double /*timeout_seconds*/) override {}
};

struct NotingCommunicator : Communicator {
  NotingCommunicator(Axis own, int index, int degree)
      : Communicator(std::make_unique<NoRanks>(index, degree)), axis(own) {}

  void launch(const Collective& collective, Stream& stream) override {
    if (size() == 1) return;
    STRATA_CHECK(collective.kind <= Collective::Kind::reduce_scatter);  // Work has no other kinds
    const Work::Kind kind = collective.kind == Collective::Kind::all_gather       ? Work::Kind::all_gather
                            : collective.kind == Collective::Kind::reduce_scatter ? Work::Kind::reduce_scatter
                                                                                  : Work::Kind::all_reduce;
    dynamic_cast<NotingStream&>(stream).noted.push_back(
        {.kind = kind,
         .bytes = std::max(bytes_of(collective.input), bytes_of(collective.output)),
         .axis = axis});
  }

  Axis axis;
};

// Addresses that are never followed, and far enough apart that no two buffers overlap.
class Nowhere {
 public:
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  std::byte* next() { return reinterpret_cast<std::byte*>(++count_ << 56); }

 private:
  uintptr_t count_ = 0;
};

constexpr std::vector<Work> UnitWork::*kCalls[] = {&UnitWork::forward, &UnitWork::recompute,
                                                   &UnitWork::restore_cheap, &UnitWork::backward_input,
                                                   &UnitWork::backward_weights};

UnitWork join_pieces(std::vector<UnitWork> pieces) {
  if (pieces.size() == 1) return std::move(pieces.front());
  UnitWork all;
  for (const auto calls : kCalls) {
    for (const UnitWork& piece : pieces) {
      const auto earlier = static_cast<int>(std::ranges::count_if(all.*calls, &Work::is_collective));
      for (Work work : piece.*calls) {
        if (work.beside >= 0) work.beside += earlier;
        (all.*calls).push_back(work);
      }
    }
  }
  all.pieces = std::move(pieces);
  return all;
}

void keep_collectives(UnitWork& work) {
  for (const auto calls : kCalls)
    std::erase_if(work.*calls, [](const Work& each) { return !each.is_collective(); });
}

}  // namespace

Work work_of(const Op& op) {
  return std::visit(Weigher(), op);
}

std::vector<UnitWork> dry_run(const Model& model, const BatchShape& shape, int64_t sequences, bool trains,
                              const std::function<void(const Op&)>& on_kernel,
                              const std::function<void(const Op&)>& on_side_kernel,
                              const ExpertSetting& experts) {
  const auto tokens_of = [&](int64_t count) {
    return std::min(shape.tokens, round_up(count * shape.sequence_length, shape.token_multiple));
  };
  const int64_t tokens = tokens_of(sequences);
  Nowhere nowhere;
  NotingStream stream;
  stream.experts = experts;
  stream.on_kernel = on_kernel;
  stream.on_side_kernel = on_side_kernel;
  NotingSide side(stream);
  NotingCommunicator tensor_group(Axis::tensor, model.share.index, model.share.degree),
      expert_group(Axis::expert, model.expert_share.index, model.expert_share.degree);

  UnitContext context = {
      .stream = &stream, .shape = shape, .share = model.share, .tensor_group = &tensor_group};
  context.batch = BatchLayout(shape).view({tokens, tokens, divide_up(tokens, shape.sequence_length), tokens},
                                          nowhere.next(), nullptr);
  context.batch.most_tokens = tokens_of(experts.exchanged_sequences);
  context.constants.data = nowhere.next();
  context.expert_group = &expert_group;
  context.expert_places = model.expert_places_in(context.constants.data, shape.sequence_length);
  if (trains && !model.routers.empty())
    context.loads = Tensor::vector(nowhere.next(), DType::f64, model.routers.back().end());
  if (model.share.overlaps) context.side = &side;
  for (std::byte*& region : context.regions) region = nowhere.next();
  std::byte *const input = nowhere.next(), *const d_output = nowhere.next(), *const d_input = nowhere.next();
  const auto hidden = [&](std::byte* data, int64_t columns) {
    return Tensor::matrix(data, shape.dtype, model.share.held_tokens(tokens), columns);
  };
  context.loss = Tensor::vector(nowhere.next(), DType::f64, 1);
  if (!trains) context.last_logits = Tensor::vector(nowhere.next(), DType::f32, model.vocabulary_size);
  std::byte *const output = nowhere.next(), *const state = nowhere.next();

  std::vector<UnitWork> all;
  for (int64_t input_columns = 0; const auto& unit : model.units) {
    const UnitCost cost = unit->cost(shape);
    context.input = hidden(input, input_columns);
    if (trains) context.d_input = hidden(d_input, input_columns);
    context.d_output = hidden(d_output, cost.output_columns);
    input_columns = cost.output_columns;
    std::vector<BoundGroup> bound;
    for (const int number : cost.groups) {
      const ParameterGroup& group = model.groups[number];
      const Tensor gradients = Tensor::vector(state, DType::f32, group.elements());
      bound.push_back(
          {&group,
           Tensor::vector(state, group.spec().format.value_or(Format{shape.dtype}).element, group.elements()),
           gradients, true});
      if (on_kernel) on_kernel(ops::Sum{.x = gradients, .squares = true, .total = context.loss});
    }
    context.groups = bound;
    const auto note = [&](void (Unit::*call)(const UnitContext&) const, Tensor bound_output) {
      context.output = bound_output;
      ((*unit).*call)(context);
      side.join();
      return std::exchange(stream.noted, {});
    };
    std::vector<UnitWork> pieces(cost.pieces);
    for (context.piece = 0; context.piece < cost.pieces; ++context.piece) {
      UnitWork& work = pieces[context.piece];
      work.forward = note(&Unit::forward, hidden(output, cost.output_columns));
      if (!trains) continue;
      work.recompute = note(&Unit::forward, {});
      if (context.piece + 1 == cost.pieces) work.restore_cheap = note(&Unit::restore_cheap, {});
      work.backward_input = note(&Unit::backward_input, {});
      if (context.piece == 0) work.backward_weights = note(&Unit::backward_weights, {});
    }
    all.push_back(join_pieces(std::move(pieces)));
  }
  return all;
}

void declare_collectives(ModelCost& cost, const Model& model, const BatchShape& shape, bool trains) {
  std::vector<UnitWork> all = dry_run(model, shape, divide_up(shape.tokens, shape.sequence_length), trains);
  for (size_t unit = 0; unit < all.size(); ++unit) {
    UnitWork& own = cost.units[unit].collectives = std::move(all[unit]);
    keep_collectives(own);
    std::ranges::for_each(own.pieces, keep_collectives);
  }
}

int64_t most_scratch_bytes(const Model& model, const BatchShape& shape, bool trains, Device& device) {
  int64_t most = 0;
  const auto note = [&](const Op& op) { most = std::max(most, device.scratch_bytes(op)); };
  dry_run(model, shape, divide_up(shape.tokens, shape.sequence_length), trains, note);
  for (const ops::AttentionShape& heads : model.attention_shapes) {
    const Tensor row = Tensor::vector(Nowhere().next(), shape.dtype, heads.heads * heads.head_size);
    if (!trains) note(ops::CachedAttention{.shape = heads, .q = row, .y = row});
  }
  return most + side_scratch_bytes(model, shape, trains, device);
}

int64_t side_scratch_bytes(const Model& model, const BatchShape& shape, bool trains, Device& device) {
  if (!model.share.overlaps) return 0;
  int64_t most = 0;
  dry_run(model, shape, divide_up(shape.tokens, shape.sequence_length), trains, {},
          [&](const Op& op) { most = std::max(most, device.scratch_bytes(op)); });
  return round_up(most, 4096);
}

}  // namespace strata::models
