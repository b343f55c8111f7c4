#include "parallel/program.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <set>

#include "core/json.h"
#include "core/tensor.h"

namespace strata::inline parallel {
namespace {

std::string_view name_of(Role role) {
  constexpr std::string_view names[] = {
      "weights",    "master",    "optimizer", "gradient",    "constants", "cache",   "scratch", "transfer",
      "host_batch", "batch",     "input",     "output",      "d_output",  "d_input", "kept",    "cheap",
      "pending",    "workspace", "loss",      "square_norm", "loads",     "logits",  "source",  "target"};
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
                                        "read",
                                        "write",
                                        "convert",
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
                                        "compressed_reduce_scatter",
                                        "compressed_all_reduce",
                                        "exchange",
                                        "fence",
                                        "measure",
                                        "update",
                                        "snapshot",
                                        "report"};
  static_assert(std::size(names) == static_cast<size_t>(ActionKind::report) + 1);
  return names[static_cast<int>(kind)];
}

std::string_view name_of(StreamKind kind) {
  constexpr std::string_view names[kStreamCount] = {
      "compute",         "upload",           "download",       "communication",
      "exchange",        "state_upload",     "state_download", "device_update",
      "gather",          "side_compute",     "host",           "host_update",
      "state_read",      "state_write",      "optimizer_read", "optimizer_write",
      "activation_read", "activation_write", "snapshot"};
  return names[static_cast<int>(kind)];
}

const Binding* Action::find(Role role) const {
  const auto found = std::ranges::find(bindings, role, &Binding::role);
  return found != bindings.end() ? &*found : nullptr;
}

const Binding* Program::find(const Action& action, Role role, int group) const {
  for (const Binding& binding : action.bindings) {
    if (binding.role == role && buffers[binding.buffer].owner == group) return &binding;
  }
  return nullptr;
}

TierBytes arena_bytes(std::span<const Program> programs) {
  TierBytes bytes = {};
  for (const Program& program : programs) {
    for (const Buffer& buffer : program.buffers) {
      if (buffer.is_chunked()) continue;
      int64_t& size = bytes[static_cast<int>(buffer.tier)];
      size = std::max(size, buffer.offset + buffer.bytes);
    }
  }
  bytes[static_cast<int>(Tier::host)] -= shared_bytes(programs.front());
  return bytes;
}

int64_t shared_bytes(const Program& program) {
  int64_t end = 0;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.shared && !buffer.is_chunked()) end = std::max(end, buffer.offset + buffer.bytes);
  }
  return round_up(end, kArenaAlignmentBytes);
}

TierBytes charged_bytes(std::span<const Program> programs, int rank) {
  TierBytes bytes = arena_bytes(programs);
  if (rank == 0) bytes[static_cast<int>(Tier::host)] += shared_bytes(programs.front());
  return bytes;
}

std::string to_text(const Buffer& buffer) {
  const std::string tier = buffer.tier == Tier::device ? "" : fmt::format("{}:", name_of(buffer.tier));
  return fmt::format("{}{}{}{}", tier, name_of(buffer.role), label(".", buffer.owner),
                     label("/", buffer.micro_batch));
}

std::string to_text(const Action& action) {
  return fmt::format("{}{}{}{}{}", name_of(action.kind), label(" unit ", action.unit),
                     label(" piece ", action.piece > 0 ? action.piece : -1), label(" group ", action.group),
                     label(" micro-batch ", action.micro_batch));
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
    text += fmt::format("{:5} {:16} {:42}", i, name_of(action.stream), to_text(action));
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

std::string trace_of_rank(int rank, const std::string& title, std::span<const TimedAction> actions) {
  const auto row_name = [&](const char* kind, int stream, const std::string& name) {
    return Json(Json::Object{
        {"name", kind}, {"ph", "M"}, {"pid", rank}, {"tid", stream}, {"args", Json::Object{{"name", name}}}});
  };
  std::string events = row_name("process_name", 0, title).dump();
  const auto add = [&](const Json& event) { events += ",\n" + event.dump(); };
  std::set<StreamKind> named;
  for (const auto& [action, start_seconds, seconds] : actions) {
    const auto stream = static_cast<int>(action->stream);
    if (named.insert(action->stream).second)
      add(row_name("thread_name", stream, std::string(name_of(action->stream))));
    add(Json::Object{{"name", to_text(*action)},
                     {"cat", std::string(name_of(action->kind))},
                     {"ph", "X"},
                     {"pid", rank},
                     {"tid", stream},
                     {"ts", 1e6 * start_seconds},
                     {"dur", 1e6 * seconds}});
  }
  return events;
}

std::string join_traces(const std::vector<std::string>& of_ranks) {
  return fmt::format("{{\"traceEvents\": [\n{}\n]}}\n", fmt::join(of_ranks, ",\n"));
}

}  // namespace strata::inline parallel
