#include "engine/run/snapshots.h"

#include <algorithm>

#include "engine/run/slab_boxes.h"

namespace strata::engine {

Snapshots::Snapshots(Device& device, const Model& model, const planner::CompiledPlan& plan,
                     const Memory& memory)
    : program_(plan.programs.front()), memory_(memory) {
  const RankPlan rank_plan = plan.rank_plan();
  for (const Action& action : program_.actions) {
    if (action.kind != ActionKind::snapshot) continue;
    const BufferId home = action.bindings.at(0).buffer;
    parts_[home] = {overlap(program_.buffers[home].elements(), rank_plan.placement(action.group).saved)};
  }
  for (auto& [home, part] : parts_) {
    const Buffer& buffer = program_.buffers[home];
    add_part(model.groups[buffer.owner], buffer, kind_of(home, program_, plan.plan.optimizer), part);
    if (buffer.tier == Tier::nvme && !channel_) channel_ = memory.open_channel();
    if (buffer.tier == Tier::device && !memory.host_reaches(buffer) && !stream_)
      stream_ = device.create_stream(StreamKind::download);
  }
}

void Snapshots::add_part(const models::ParameterGroup& group, const Buffer& buffer, std::string_view kind,
                         Part& part) {
  part.offset = share_.add_part(bytes_for(buffer.dtype, part.elements.count));
  for (const auto& [parameter, box, first, row_stride] : boxes_in(group, part.elements)) {
    const int64_t skipped = first % block_elements(buffer.dtype);
    share_.add_extent({.name = parameter->name,
                       .kind = std::string(kind),
                       .dtype = buffer.dtype,
                       .shape = parameter->checkpoint_shape(),
                       .exported_transposed = parameter->stored_transposed},
                      {.box = box,
                       .offset = part.offset + bytes_for(buffer.dtype, first - skipped - part.elements.first),
                       .row_stride = row_stride,
                       .skipped = skipped});
  }
}

void Snapshots::take_all(checkpoint::ShareWriter& writer) {
  for (const auto& [home, part] : parts_) take(home, writer);
}

void Snapshots::take(BufferId home, checkpoint::ShareWriter& writer) {
  const Part& part = parts_.at(home);
  const Buffer& buffer = program_.buffers[home];
  const auto bytes = static_cast<size_t>(bytes_for(buffer.dtype, part.elements.count));
  if (buffer.tier == Tier::nvme) {
    const offload::Extent chunk = extent_of(buffer, memory_.view(program_, program_.state.disk_cache).data);
    channel_->read({&chunk, 1});
    return writer.write(
        part.offset,
        chunk.memory.subspan(bytes_for(buffer.dtype, part.elements.first - buffer.origin), bytes));
  }
  const std::span<const std::byte> state = {memory_.view(buffer, part.elements).data, bytes};
  memory_.host_reaches(buffer) ? writer.write(part.offset, state)
                               : take_from_device(state, part.offset, writer);
}

// One half of the buffer fills while the other is written. A buffer too small to halve holds any part whole.
void Snapshots::take_from_device(std::span<const std::byte> bytes, int64_t offset,
                                 checkpoint::ShareWriter& writer) {
  const Tensor staging = memory_.view(program_, program_.state.transfer);
  const int64_t half = staging.extent_bytes() / 2 / checkpoint::kBlockBytes * checkpoint::kBlockBytes;
  const int64_t all = std::ssize(bytes), step = half > 0 ? half : all;
  STRATA_CHECK(step <= staging.extent_bytes());
  const auto slice = [&](int64_t done) {
    return std::span(staging.data + done / step % 2 * step, std::min(step, all - done));
  };
  const auto fetch = [&](int64_t done) {
    if (done < all) stream_->copy(bytes.data() + done, slice(done).data(), std::ssize(slice(done)));
  };
  fetch(0);
  for (int64_t done = 0; done < all; done += step) {
    stream_->synchronize();
    fetch(done + step);
    writer.write(offset + done, slice(done));
  }
}

}  // namespace strata::engine
