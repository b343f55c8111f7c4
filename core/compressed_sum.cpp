#include "core/compressed_sum.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/message_format.h"

namespace strata {

// One piece of each member's shard, on its way through the staging memory.
class CompressedSum::Round {
 public:
  // The pieces are the elements `within` each of `shards`.
  Round(const CompressedSum& sum, std::span<const Range> shards, Range within, const Call& call)
      : sum_(sum), self_(sum.communicator_.rank()), shards_(shards), within_(within), call_(call) {}

  Range piece(int owner) const {
    return overlap(shards_[owner], {shards_[owner].first + within_.first, within_.count});
  }

  // `result` gets the sum of this member's piece.
  void reduce(ConstTensor full, Tensor result) {
    free_ = call_.staging;
    for (int owner = 0; owner < std::ssize(shards_); ++owner) {
      if (sum_.carriers_[owner] != self_) sends_.push_back({view(full, owner), sum_.carriers_[owner]});
    }
    Tensor own_terms;
    std::vector<Tensor> terms;  // of each in carried_
    for (int owner = 0; owner < std::ssize(shards_); ++owner) {
      if (sum_.carriers_[owner] != self_) continue;
      (owner == self_ ? own_terms : terms.emplace_back()) =
          receive_rows(sum_.neighbours_, DType::f32, piece(owner).count);
    }
    exchange();

    for (size_t number = 0; number < terms.size(); ++number) {
      const int owner = sum_.carried_[number];
      sends_.push_back({compress(view(full, owner), terms[number], owner), owner});
    }
    const Tensor messages = receive_rows(sum_.far_carriers_, DType::i32, words(self_));
    exchange();
    add_up(view(full, self_), own_terms, messages, result);
  }

  // Every member gets the same rounding of every piece of `full`, from its owner.
  void spread(Tensor full) {
    free_ = call_.staging;
    const Tensor own = compress(view(full, self_), {}, self_);
    for (const int carrier : sum_.far_carriers_) sends_.push_back({own, carrier});
    std::vector<Tensor> messages;
    messages.reserve(sum_.carried_.size());
    for (const int owner : sum_.carried_)
      messages.push_back(receive_rows({&owner, 1}, DType::i32, words(owner)));
    exchange();
    add_up({}, {}, own, view(full, self_));
    for (size_t number = 0; number < messages.size(); ++number)
      add_up({}, {}, messages[number], view(full, sum_.carried_[number]));

    for (int owner = 0; owner < std::ssize(shards_); ++owner) {
      if (sum_.carriers_[owner] != self_) {
        receives_.push_back({view(full, owner), sum_.carriers_[owner]});
      } else {
        for (const int neighbour : sum_.neighbours_) sends_.push_back({view(full, owner), neighbour});
      }
    }
    exchange();
  }

 private:
  template <typename Byte>
  TensorView<Byte> view(TensorView<Byte> full, int owner) const {
    return piece(owner).empty() ? TensorView<Byte>() : full.slice_columns(piece(owner));
  }

  int64_t words(int owner) const { return message_words(sum_.format_, piece(owner).count); }

  Tensor stage(DType dtype, int64_t rows, int64_t columns) {
    const Tensor matrix = Tensor::matrix(free_.data(), dtype, rows, columns);
    STRATA_CHECK(matrix.extent_bytes() <= std::ssize(free_));
    free_ = free_.subspan(matrix.extent_bytes());
    return matrix;
  }

  // A row from each peer, in the next exchange.
  Tensor receive_rows(std::span<const int> peers, DType dtype, int64_t columns) {
    const Tensor matrix = stage(dtype, std::ssize(peers), columns);
    for (int64_t row = 0; row < matrix.rows; ++row)
      receives_.push_back({matrix.slice_rows(row, 1), peers[row]});
    return matrix;
  }

  void exchange() {
    sum_.communicator_.exchange(sends_, receives_, call_.stream);
    sends_.clear();
    receives_.clear();
  }

  Tensor compress(ConstTensor x, ConstTensor terms, int owner) {
    const Tensor message = stage(DType::i32, 1, words(owner));
    if (!x.empty())
      call_.stream.launch(ops::Compress{sum_.format_, x, terms, message, call_.seed, piece(owner).first});
    return message;
  }

  void add_up(ConstTensor x, ConstTensor terms, ConstTensor messages, Tensor y) {
    if (!y.empty()) call_.stream.launch(ops::SumCompressed{sum_.format_, x, terms, messages, y});
  }

  const CompressedSum& sum_;
  int self_;
  std::span<const Range> shards_;
  Range within_;
  const Call& call_;
  std::span<std::byte> free_;  // of the staging memory
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
};

// A node's members take the other nodes' shards in turn, so each carries as many.
CompressedSum::CompressedSum(Communicator& communicator, Transport format, std::span<const int> nodes)
    : communicator_(communicator), format_(format) {
  const int self = communicator.rank(), size = communicator.size();
  STRATA_CHECK(format != Transport::fp32 && std::ssize(nodes) == size);
  std::map<int, std::vector<int>> by_node;
  for (int member = 0; member < size; ++member) by_node[nodes[member]].push_back(member);
  STRATA_CHECK(by_node.size() > 1);
  const auto carrier_of = [&](int owner, const std::vector<int>& members) {
    if (nodes[owner] == nodes[members.front()]) return owner;
    const int64_t among_others = owner - (std::ranges::lower_bound(members, owner) - members.begin());
    return members[among_others % std::ssize(members)];
  };

  const std::vector<int>& own = by_node[nodes[self]];
  for (int member = 0; member < size; ++member) {
    carriers_.push_back(carrier_of(member, own));
    if (member != self && nodes[member] == nodes[self]) neighbours_.push_back(member);
    if (member != self && carriers_.back() == self) carried_.push_back(member);
  }
  for (const auto& [node, members] : by_node) {
    if (node != nodes[self]) far_carriers_.push_back(carrier_of(self, members));
    const int64_t shards = divide_up(size, std::ssize(members));
    most_terms_ = std::max(most_terms_, shards * (std::ssize(members) - 1));
    most_messages_ = std::max(most_messages_, shards - 1 + std::ssize(by_node) - 1);
  }
  // The sum must not depend on how nodes are numbered.
  std::ranges::sort(far_carriers_);
}

std::vector<int> CompressedSum::peers() const {
  std::vector<int> all = neighbours_;
  all.insert(all.end(), carried_.begin(), carried_.end());
  all.insert(all.end(), far_carriers_.begin(), far_carriers_.end());
  std::ranges::sort(all);
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

int64_t CompressedSum::round_elements(int64_t staging_bytes) const {
  STRATA_CHECK(staging_bytes >= least_staging_bytes(communicator_.size()));
  const int64_t bytes_of_block =
      most_terms_ * block_bytes(Transport::fp32) + most_messages_ * block_bytes(format_);
  return (staging_bytes - most_messages_ * kMessageAlignmentBytes) / bytes_of_block * kMessageBlock;
}

void CompressedSum::reduce_scatter(ConstTensor full, Tensor shard, std::span<const int64_t> shares,
                                   const Call& call) const {
  const int self = communicator_.rank();
  std::vector<Range> shards;
  for (const int64_t share : shares) {
    STRATA_CHECK(share % kMessageBlock == 0);
    shards.push_back({shards.empty() ? 0 : shards.back().end(), share});
  }
  STRATA_CHECK(std::ssize(shards) == communicator_.size() && full.dtype == DType::f32);
  STRATA_CHECK(shards.back().end() == full.elements() && shards[self].count == shard.elements());
  const int64_t each = round_elements(std::ssize(call.staging));
  for (int64_t done = 0; done < std::ranges::max(shares); done += each) {
    Round round(*this, shards, {done, each}, call);
    const int64_t count = round.piece(self).count;
    round.reduce(full, count == 0 ? Tensor() : shard.slice_columns(done, count));
  }
}

void CompressedSum::all_reduce(Tensor x, const Call& call) const {
  STRATA_CHECK(x.dtype == DType::f32 && x.elements() % kMessageBlock == 0);
  std::vector<Range> shards;
  for (int member = 0; member < communicator_.size(); ++member) {
    const Range blocks = part_of(x.elements() / kMessageBlock, communicator_.size(), member);
    shards.push_back({blocks.first * kMessageBlock, blocks.count * kMessageBlock});
  }
  const int64_t each = round_elements(std::ssize(call.staging));
  for (int64_t done = 0; done < shards.front().count; done += each) {
    Round round(*this, shards, {done, each}, call);
    const Range own = round.piece(communicator_.rank());
    round.reduce(x, own.empty() ? Tensor() : x.slice_columns(own));
    round.spread(x);
  }
}

}  // namespace strata
