#include <cmath>
#include <cstring>
#include <map>

#include "core/dynamic8.h"
#include "engine/run/slab_boxes.h"
#include "engine/run/state_transfer.h"

namespace strata::engine {
namespace {

// Some elements of one buffer or chunk, as many as the transfer buffer holds.
struct Window {
  BufferId home = kNoBuffer;
  Range elements;
  BufferId rounded = kNoBuffer;  // the working weights, if they follow from these master weights
  std::vector<SlabBox> boxes;
};

// Of all that the rank restores, in the order in which a rank writes them.
std::vector<Window> list_windows(const Model& model, const Program& program, const RankPlan& rank_plan,
                                 int64_t most_elements) {
  std::vector<Window> windows;
  const auto add = [&](BufferId id, Range elements, BufferId rounded = kNoBuffer) {
    const Range homes = program.homes_of(id);
    for (auto home = static_cast<BufferId>(homes.first); home < homes.end(); ++home) {
      const Buffer& buffer = program.buffers[home];
      const Range part = overlap(buffer.elements(), elements);
      for (int64_t first = part.first; first < part.end(); first += most_elements) {
        const Range window = overlap({first, most_elements}, part);
        windows.push_back({home, window, rounded, boxes_in(model.groups[buffer.owner], window)});
      }
    }
  };
  for (size_t number = 0; number < model.groups.size(); ++number) {
    const State::Group& group = program.state.groups[number];
    const Range own = rank_plan.placement(static_cast<int>(number)).restored;
    if (own.empty()) continue;
    const bool has_master = group.master != kNoBuffer && group.master != group.weights;
    has_master ? add(group.master, own, group.weights) : add(group.weights, own);
    for (const BufferId id : group.optimizer) add(id, own);
  }
  return windows;
}

// Of an element that holds no parameter, and so fits any scale.
constexpr float kNoScale = -1;

// Keeps the codes if they share a scale, as they do on the layout that saved them. Encoding their values
// again would not give the same bits.
Dynamic8Block join_block(DType dtype, const uint8_t* codes, const float* scales) {
  Dynamic8Block block = {std::max(0.0F, *std::max_element(scales, scales + kDynamic8Elements))};
  std::copy_n(codes, kDynamic8Elements, block.codes);
  const auto fits = [&](float scale) { return scale == block.scale || scale == kNoScale; };
  if (std::isfinite(block.scale) && std::all_of(scales, scales + kDynamic8Elements, fits)) return block;
  float values[kDynamic8Elements];
  const std::span levels = levels_of(dtype);
  for (int64_t i = 0; i < kDynamic8Elements; ++i) values[i] = levels[codes[i]] * scales[i];
  return encode_block(values, dtype);
}

// Leaves the window's blocks at the start of `floats`, which has room for each of its elements in fp32.
template <typename TensorOf>
void read_scaled(checkpoint::Reader& reader, const Window& window, DType dtype, const TensorOf& tensor_of,
                 float* floats) {
  const int64_t count = window.elements.count;
  const bool has_codes =
      std::ranges::all_of(window.boxes, [&](const SlabBox& box) { return tensor_of(box).dtype == dtype; });
  std::vector<uint8_t> codes(has_codes ? count : 0, code_of_zero(dtype));
  std::fill_n(floats, count, has_codes ? kNoScale : 0);
  for (const SlabBox& box : window.boxes) {
    const int64_t first = box.first - window.elements.first;
    const Tensor into = {reinterpret_cast<std::byte*>(floats + first), DType::f32, box.box.rows.count,
                         box.box.columns.count, box.row_stride};
    has_codes ? reader.read_codes(tensor_of(box), box.box, &codes[first], into)
              : reader.read(tensor_of(box), box.box, into);
  }
  for (int64_t first = 0; first < count; first += kDynamic8Elements) {
    const Dynamic8Block block =
        has_codes ? join_block(dtype, &codes[first], floats + first)
                  : encode_block(std::span<const float, kDynamic8Elements>(floats + first, kDynamic8Elements),
                                 dtype);
    std::memcpy(reinterpret_cast<std::byte*>(floats) + bytes_for(dtype, first), &block, sizeof block);
  }
}

}  // namespace

void StateTransfer::restore(Stream& stream, checkpoint::Reader& reader) {
  std::map<std::pair<std::string_view, std::string_view>, const checkpoint::SavedTensor*> tensors;
  for (const checkpoint::SavedTensor& tensor : reader.manifest().tensors)
    tensors[{tensor.name, tensor.kind}] = &tensor;
  const auto tensor_of = [&](const Window& window, const SlabBox& box) -> const checkpoint::SavedTensor& {
    return *tensors.at({box.parameter->name, kind_of(window.home, program_, rank_plan_.plan().optimizer)});
  };
  // Where to put elements of a buffer: in it, if the host can reach them there.
  const auto place_for = [&](BufferId id, Range elements) {
    const Buffer& buffer = program_.buffers[id];
    return memory_.host_reaches(buffer) ? memory_.view(buffer, elements).data : transfer_.data;
  };

  const std::vector<Window> windows = list_windows(model_, program_, rank_plan_, transfer_.elements());
  for (const Window& window : windows) {
    for (const SlabBox& box : window.boxes) reader.expect(tensor_of(window, box), box.box);
  }
  for (const Window& window : windows) {
    const DType dtype = program_.buffers[window.home].dtype;
    const Range elements = window.elements;
    if (has_scales(dtype)) {
      STRATA_CHECK(elements.first % kDynamic8Elements == 0 && elements.count % kDynamic8Elements == 0);
      const auto tensor_in = [&](const SlabBox& box) -> const auto& {
        return tensor_of(window, box);
      };
      read_scaled(reader, window, dtype, tensor_in, transfer_.as<float>());
      access_.write(stream, window.home, elements, transfer_.data);
      continue;
    }
    std::byte* place = place_for(window.home, elements);
    if (place == transfer_.data) std::memset(place, 0, elements.count * size_of(dtype));
    for (const SlabBox& box : window.boxes) {
      reader.read(tensor_of(window, box), box.box,
                  {place + (box.first - elements.first) * size_of(dtype), dtype, box.box.rows.count,
                   box.box.columns.count, box.row_stride});
    }
    if (place == transfer_.data) access_.write(stream, window.home, elements, place);
    if (window.rounded == kNoBuffer) continue;

    // This may be in place: each narrower element lands on one that has been read.
    std::byte* rounded = place_for(window.rounded, elements);
    encode_floats(reinterpret_cast<const float*>(place), program_.buffers[window.rounded].dtype,
                  elements.count, rounded);
    if (rounded == transfer_.data) access_.write(stream, window.rounded, elements, rounded);
  }
  access_.finish();
}

// A ring: in each round, every member's next piece visits all the others.
void StateTransfer::pass_around(Stream& stream, BufferId id, Range own, RankGroup& ring) {
  if (ring.size() == 1) return;
  constexpr std::string_view kPurpose = "passing on a checkpoint's state";
  const DType dtype = program_.buffers[id].dtype;
  const int next = (ring.rank() + 1) % ring.size(), previous = (ring.rank() + ring.size() - 1) % ring.size();
  const int64_t granule = std::max<int64_t>(block_elements(dtype), 2);  // whole blocks, and whole words
  const int64_t most = -ring.max(-transfer_.elements()) / granule * granule;
  const int64_t longest = ring.max(own.count);
  const auto words = [&](void* data, int64_t bytes) {
    return Tensor::vector(static_cast<std::byte*>(data), DType::i32, bytes / size_of(DType::i32));
  };
  const auto swap = [&](Tensor sent, Tensor received) {
    const Send send = {sent, next};
    const Receive receive = {received, previous};
    ring.transfer({&send, 1}, {&receive, 1}, kPurpose);
  };
  std::vector<std::byte> outgoing;
  for (int64_t done = 0; done < longest; done += most) {
    Range piece = overlap({own.first + done, most}, own);
    access_.read(stream, id, piece, transfer_.data);
    for (int hop = 1; hop < ring.size(); ++hop) {
      outgoing.assign(transfer_.data, transfer_.data + bytes_for(dtype, piece.count));
      Range sent = piece;
      swap(words(&sent, sizeof sent), words(&piece, sizeof piece));
      swap(words(outgoing.data(), std::ssize(outgoing)),
           words(transfer_.data, bytes_for(dtype, piece.count)));
      access_.write(stream, id, piece, transfer_.data);
    }
  }
}

void StateTransfer::spread(Stream& stream, RankGroup& world) {
  for (int number = 0; number < std::ssize(model_.groups); ++number) {
    const State::Group& group = program_.state.groups[number];
    const Placement& placement = rank_plan_.placement(number);
    if (placement.elements == 0 || placement.frozen || placement.shares_weights) continue;
    if (placement.has_copies && !placement.shard.empty()) {
      const std::unique_ptr<RankGroup> copies = world.subset(rank_plan_.members(placement.copies));
      std::vector<BufferId> ids = {group.weights};
      if (group.master != kNoBuffer && group.master != group.weights) ids.push_back(group.master);
      ids.insert(ids.end(), group.optimizer.begin(), group.optimizer.end());
      for (const BufferId id : ids) pass_around(stream, id, placement.restored, *copies);
    }
    if (placement.sharded() && !placement.gathers_weights)
      pass_around(stream, group.weights, placement.shard,
                  *world.subset(rank_plan_.members(placement.sharers)));
  }
  access_.finish();
}

}  // namespace strata::engine
