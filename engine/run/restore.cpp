#include "engine/run/restore.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "engine/run/slab_boxes.h"

namespace strata::engine {
namespace {

using checkpoint::SavedTensor;

// Some elements of one buffer or chunk, as many as the transfer buffer holds.
struct Window {
  BufferId home = kNoBuffer;
  Range elements;
  BufferId rounded = kNoBuffer;  // the working weights, if they follow from these master weights
};

class Restorer {
 public:
  Restorer(checkpoint::Reader& reader, const Model& model, const OptimizerState& state,
           const Program& program, const Memory& memory, StateAccess& access, Stream& stream)
      : reader_(reader),
        model_(model),
        state_(state),
        program_(program),
        memory_(memory),
        access_(access),
        stream_(stream),
        transfer_(memory.view(program, program.state.transfer)) {
    for (const SavedTensor& tensor : reader.manifest().tensors)
      tensors_[{tensor.name, tensor.kind}] = &tensor;
  }

  void run() {
    for (size_t group = 0; group < model_.groups.size(); ++group) {
      if (!model_.groups[group].frozen()) list_windows(program_.state.groups[group]);
    }
    for (const Window& window : windows_) {
      for (const SlabBox& box : boxes_of(window)) reader_.expect(tensor_of(window, box), box.box);
    }
    for (const Window& window : windows_) fill(window);
    access_.finish();
  }

 private:
  // In the order in which a rank writes them.
  void list_windows(const State::Group& group) {
    if (group.weights == kNoBuffer) return;
    if (program_.buffers[group.weights].shared && group.gradient == kNoBuffer) return;  // another rank's
    const Range whole = program_.buffers[group.weights].elements();
    if (group.master == group.weights) {
      add_windows(group.weights, whole);
    } else {
      const Range shard = program_.buffers[group.master].elements();
      add_windows(group.weights, {whole.first, shard.first - whole.first});
      add_windows(group.weights, {shard.end(), whole.end() - shard.end()});
      add_windows(group.master, shard, group.weights);
    }
    for (const BufferId id : group.optimizer) add_windows(id, whole);
  }

  void add_windows(BufferId id, Range elements, BufferId rounded = kNoBuffer) {
    const Range homes = program_.homes_of(id);
    for (auto home = static_cast<BufferId>(homes.first); home < homes.end(); ++home) {
      const Range part = overlap(program_.buffers[home].elements(), elements);
      for (int64_t first = part.first; first < part.end(); first += transfer_.elements())
        windows_.push_back({home, overlap({first, transfer_.elements()}, part), rounded});
    }
  }

  std::vector<SlabBox> boxes_of(const Window& window) const {
    return boxes_in(model_.groups[program_.buffers[window.home].owner], window.elements);
  }

  const SavedTensor& tensor_of(const Window& window, const SlabBox& box) const {
    return *tensors_.at({box.parameter->name, kind_of(window.home, program_, state_)});
  }

  // Where to put elements of a buffer: in it, if the host can reach them there.
  std::byte* place_for(BufferId id, Range elements) const {
    const Buffer& buffer = program_.buffers[id];
    return memory_.host_reaches(buffer) ? memory_.view(buffer, elements).data : transfer_.data;
  }

  void fill(const Window& window) {
    const DType dtype = program_.buffers[window.home].dtype;
    const Range elements = window.elements;
    std::byte* place = place_for(window.home, elements);
    if (place == transfer_.data) std::memset(place, 0, elements.count * size_of(dtype));
    for (const SlabBox& box : boxes_of(window)) {
      reader_.read(tensor_of(window, box), box.box,
                   {place + (box.first - elements.first) * size_of(dtype), dtype, box.box.rows.count,
                    box.box.columns.count, box.row_stride});
    }
    if (place == transfer_.data) access_.write(stream_, window.home, elements, place);
    if (window.rounded == kNoBuffer) return;

    // This may be in place: each narrower element lands on one that has been read.
    std::byte* rounded = place_for(window.rounded, elements);
    encode_floats(reinterpret_cast<const float*>(place), program_.buffers[window.rounded].dtype,
                  elements.count, rounded);
    if (rounded == transfer_.data) access_.write(stream_, window.rounded, elements, rounded);
  }

  checkpoint::Reader& reader_;
  const Model& model_;
  const OptimizerState& state_;
  const Program& program_;
  const Memory& memory_;
  StateAccess& access_;
  Stream& stream_;
  Tensor transfer_;
  std::map<std::pair<std::string_view, std::string_view>, const SavedTensor*> tensors_;
  std::vector<Window> windows_;
};

}  // namespace

void restore_state(checkpoint::Reader& reader, const Model& model, const OptimizerState& state,
                   const Program& program, const Memory& memory, StateAccess& access, Stream& stream) {
  Restorer(reader, model, state, program, memory, access, stream).run();
}

}  // namespace strata::engine
