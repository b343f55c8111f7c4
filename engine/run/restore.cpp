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
std::vector<Window> list_windows(const Model& model, const Program& program, int64_t most_elements) {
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
    if (model.groups[number].frozen() || group.weights == kNoBuffer) continue;
    if (program.buffers[group.weights].shared && group.gradient == kNoBuffer) continue;  // another rank's
    const Range whole = program.buffers[group.weights].elements();
    if (group.master == group.weights) {
      add(group.weights, whole);
    } else {
      const Range shard = program.buffers[group.master].elements();
      add(group.weights, {whole.first, shard.first - whole.first});
      add(group.weights, {shard.end(), whole.end() - shard.end()});
      add(group.master, shard, group.weights);
    }
    for (const BufferId id : group.optimizer) add(id, whole);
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

  const std::vector<Window> windows = list_windows(model_, program_, transfer_.elements());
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

}  // namespace strata::engine
