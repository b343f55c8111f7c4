#include "core/communicator.h"

#include <utility>

#include "core/error.h"

namespace strata {
namespace {

template <typename Byte>
TensorView<Byte> flat(TensorView<Byte> x) {
  STRATA_CHECK(x.contiguous());
  return TensorView<Byte>::vector(x.data, x.dtype, x.elements());
}

class Identity final : public Communicator {
 public:
  explicit Identity(std::unique_ptr<RankGroup> group) : Communicator(std::move(group)) {}

 private:
  void launch(const Collective& collective, Stream& stream) override {
    const auto copy = [&](ConstTensor from, Tensor to) {
      STRATA_CHECK(from.dtype == to.dtype && from.elements() == to.elements());
      if (from.data != to.data) stream.copy(from.data, to.data, from.extent_bytes());
    };
    copy(collective.input, collective.output);
    STRATA_CHECK(collective.sends.size() == collective.receives.size());
    for (size_t i = 0; i < collective.sends.size(); ++i)
      copy(collective.sends[i].from, collective.receives[i].to);
  }
};

}  // namespace

std::string Collective::describe() const {
  const auto values = [](ConstTensor x) {
    return fmt::format("{} {} values", x.elements(), name_of(x.dtype));
  };
  switch (kind) {
    case Kind::all_reduce:
      return fmt::format("an all-reduce ({}) of {}", reduction == Reduction::sum ? "sum" : "max",
                         values(input));
    case Kind::all_gather:
      return "an all-gather of " + values(output);
    case Kind::reduce_scatter:
      return "a reduce-scatter of " + values(input);
    case Kind::exchange:
      break;
  }
  return "an exchange";
}

void Communicator::all_reduce(Tensor x, Reduction reduction, Stream& stream) {
  STRATA_CHECK(x.dtype != DType::f16);
  if (x.empty()) return;
  launch({.kind = Collective::Kind::all_reduce, .reduction = reduction, .input = flat(x), .output = flat(x)},
         stream);
}

void Communicator::all_gather(ConstTensor shard, Tensor full, Stream& stream,
                              std::span<const int64_t> shares) {
  std::vector<int64_t> offsets = offsets_of(shard, full, shares);
  if (full.empty()) return;
  launch({.kind = Collective::Kind::all_gather,
          .input = flat(shard),
          .output = flat(full),
          .offsets = std::move(offsets)},
         stream);
}

void Communicator::reduce_scatter(ConstTensor full, Tensor shard, Stream& stream,
                                  std::span<const int64_t> shares) {
  STRATA_CHECK(full.dtype != DType::f16);
  std::vector<int64_t> offsets = offsets_of(shard, full, shares);
  if (full.empty()) return;
  launch({.kind = Collective::Kind::reduce_scatter,
          .input = flat(full),
          .output = flat(shard),
          .offsets = std::move(offsets)},
         stream);
}

void Communicator::exchange(std::span<const Send> sends, std::span<const Receive> receives, Stream& stream) {
  Collective collective{.kind = Collective::Kind::exchange};
  for (const Send& send : sends) {
    STRATA_CHECK(send.peer >= 0 && send.peer < size());
    if (!send.from.empty()) collective.sends.push_back({flat(send.from), send.peer});
  }
  for (const Receive& receive : receives) {
    STRATA_CHECK(receive.peer >= 0 && receive.peer < size());
    if (!receive.to.empty()) collective.receives.push_back({flat(receive.to), receive.peer});
  }
  if (!collective.sends.empty() || !collective.receives.empty()) launch(collective, stream);
}

std::vector<int64_t> Communicator::offsets_of(ConstTensor shard, ConstTensor full,
                                              std::span<const int64_t> shares) const {
  STRATA_CHECK(shares.empty() || std::ssize(shares) == size());
  std::vector<int64_t> offsets{0};
  for (int member = 0; member < size(); ++member) {
    const int64_t share = shares.empty() ? shard.elements() : shares[member];
    STRATA_CHECK(share >= 0);
    offsets.push_back(offsets.back() + share);
  }
  STRATA_CHECK(offsets.back() == full.elements());
  STRATA_CHECK(offsets[rank() + 1] - offsets[rank()] == shard.elements());
  if (shard.empty()) return offsets;

  STRATA_CHECK(shard.dtype == full.dtype);
  const bool in_place = shard.data == full.data + offsets[rank()] * size_of(full.dtype);
  const bool apart =
      shard.data + shard.extent_bytes() <= full.data || full.data + full.extent_bytes() <= shard.data;
  STRATA_CHECK(in_place || apart);
  return offsets;
}

std::unique_ptr<Communicator> Device::connect_for_many_calls(std::unique_ptr<RankGroup> group) {
  return connect(std::move(group));
}

std::unique_ptr<Communicator> open_communicator(Device& device, std::unique_ptr<RankGroup> group,
                                                bool makes_many_calls) {
  if (group->size() == 1) return std::make_unique<Identity>(std::move(group));
  return makes_many_calls ? device.connect_for_many_calls(std::move(group))
                          : device.connect(std::move(group));
}

}  // namespace strata
