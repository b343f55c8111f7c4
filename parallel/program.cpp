#include "parallel/program.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>

namespace strata {
namespace {

std::string_view name_of(Role role) {
  constexpr std::string_view names[] = {
      "weights",  "master",      "first_moment", "second_moment", "gradient", "constants",
      "scratch",  "transfer",    "host_batch",   "batch",         "input",    "output",
      "d_output", "d_input",     "kept",         "cheap",         "pending",  "workspace",
      "loss",     "square_norm", "logits",       "source",        "target"};
  static_assert(std::size(names) == static_cast<size_t>(Role::target) + 1);
  return names[static_cast<int>(role)];
}

std::string label(std::string_view word, int number) {
  return number < 0 ? "" : fmt::format("{}{}", word, number);
}

}  // namespace

std::string_view name_of(ActionKind kind) {
  constexpr std::string_view names[] = {"stage",
                                        "load",
                                        "store",
                                        "forward",
                                        "forward_backward",
                                        "recompute",
                                        "restore_cheap",
                                        "backward_input",
                                        "backward_weights",
                                        "clear",
                                        "clear_gaps",
                                        "add",
                                        "gather",
                                        "reduce_scatter",
                                        "all_reduce",
                                        "exchange",
                                        "measure",
                                        "update",
                                        "report"};
  static_assert(std::size(names) == static_cast<size_t>(ActionKind::report) + 1);
  return names[static_cast<int>(kind)];
}

std::string_view name_of(StreamKind kind) {
  constexpr std::string_view names[kStreamCount] = {"compute",       "upload",   "download",
                                                    "communication", "exchange", "host"};
  return names[static_cast<int>(kind)];
}

const Binding* Action::find(Role role) const {
  for (const Binding& binding : bindings) {
    if (binding.role == role) return &binding;
  }
  return nullptr;
}

const Binding* Program::find(const Action& action, Role role, int group) const {
  for (const Binding& binding : action.bindings) {
    if (binding.role == role && buffers[binding.buffer].owner == group) return &binding;
  }
  return nullptr;
}

TierBytes arena_bytes(const std::vector<Program>& programs) {
  TierBytes bytes = {};
  for (const Program& program : programs) {
    for (const Buffer& buffer : program.buffers) {
      int64_t& size = bytes[static_cast<int>(buffer.tier)];
      size = std::max(size, buffer.offset + buffer.bytes);
    }
  }
  return bytes;
}

std::string to_text(const Buffer& buffer) {
  return fmt::format("{}{}{}{}", buffer.tier == Tier::host ? "host:" : "", name_of(buffer.role),
                     label(".", buffer.owner), label("/", buffer.micro_batch));
}

std::string to_text(const Action& action) {
  return fmt::format("{}{}{}{}", name_of(action.kind), label(" unit ", action.unit),
                     label(" group ", action.group), label(" micro-batch ", action.micro_batch));
}

std::string to_text(ProgramKind kind) {
  constexpr std::string_view names[] = {"first step", "steady step", "drain", "evaluate", "predict"};
  return std::string(names[static_cast<int>(kind)]);
}

std::string to_text(const Program& program) {
  constexpr std::string_view marks[] = {"<", ">", "+"};  // read, write, update
  std::string text = to_text(program.kind) + "\n";
  for (size_t i = 0; i < program.actions.size(); ++i) {
    const Action& action = program.actions[i];
    text += fmt::format("{:5} {:13} {:42}", i, name_of(action.stream), to_text(action));
    for (const Binding& binding : action.bindings) {
      text += fmt::format(" {}{}", marks[static_cast<int>(binding.access)],
                          to_text(program.buffers[binding.buffer]));
      if (binding.part) text += fmt::format("[{}:{}]", binding.part->first, binding.part->end());
      text += label("@", binding.peer);
    }
    for (const ActionRef& wait : action.waits) text += fmt::format(" after {}:{}", wait.program, wait.action);
    text += "\n";
  }
  return text;
}

}  // namespace strata
