#include "launcher/checkpoint_commands.h"

#include <ctime>

#include "core/json.h"
#include "core/text.h"
#include "engine/folder/run_record.h"
#include "launcher/terminal_text.h"
#include "models/files/safetensors.h"

namespace strata::launcher {
namespace {

// What a command found, for people and for programs.
struct Findings {
  std::vector<std::string> lines;
  Json json;
  bool is_clean = true;
};

std::string format_time(int64_t unix_seconds) {
  const std::time_t time = unix_seconds;
  std::tm parts{};
  char text[32] = "";
  if (::gmtime_r(&time, &parts) != nullptr) std::strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%SZ", &parts);
  return text;
}

Findings list(const std::string& run, const engine::Environment& environment) {
  constexpr const char* kLevelNames[] = {"memory", "local", "run"};
  Findings findings;
  Json::Array entries;
  for (const engine::ListedCheckpoint& each : engine::list_checkpoints(run, environment)) {
    const char* level = kLevelNames[static_cast<int>(each.level)];
    const std::string time = each.unix_seconds != 0 ? format_time(each.unix_seconds) : "";
    findings.lines.push_back(fmt::format("step {:<8} {:<6} {:>10}  {:20}  {}", each.step, level,
                                         format_bytes(each.bytes), time,
                                         each.fault.empty() ? each.path.string() : "FAULT " + each.fault));
    entries.emplace_back(Json::Object{{"step", each.step},
                                      {"level", level},
                                      {"path", each.path.string()},
                                      {"bytes", each.bytes},
                                      {"time", time},
                                      {"fault", each.fault.empty() ? Json() : Json(each.fault)}});
  }
  if (entries.empty()) findings.lines.push_back(fmt::format("{} has no checkpoint yet.", run));
  findings.json = Json::Object{{"checkpoints", entries}};
  return findings;
}

void add_tensors(const engine::Inspection& inspection, Findings& findings) {
  const std::vector<checkpoint::SavedTensor>& tensors = inspection.manifest.tensors;
  size_t width = 6;
  for (const checkpoint::SavedTensor& tensor : tensors)
    width = std::clamp<size_t>(tensor.name.size(), width, 80);
  findings.lines.push_back(fmt::format("{:{}} {:13} {:5} {:15} {:>10} {:>10} {:>10} {:>10} {}", "tensor",
                                       width, "kind", "dtype", "shape", "min", "max", "mean", "std",
                                       "non-finite"));
  Json::Array entries;
  int64_t non_finite = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const checkpoint::SavedTensor& tensor = tensors[i];
    const engine::Inspection::Statistics& values = inspection.statistics[i];
    const std::vector<int64_t> shape = engine::exported_shape(tensor);
    non_finite += values.non_finite;
    findings.lines.push_back(fmt::format("{:{}} {:13} {:5} {:15} {:10.3g} {:10.3g} {:10.3g} {:10.3g} {:10}",
                                         tensor.name, width, tensor.kind, name_of(tensor.dtype),
                                         models::format_shape(shape), values.least, values.greatest,
                                         values.mean, values.deviation, values.non_finite));
    entries.emplace_back(Json::Object{{"name", tensor.name},
                                      {"kind", tensor.kind},
                                      {"dtype", std::string(name_of(tensor.dtype))},
                                      {"shape", Json::Array(shape.begin(), shape.end())},
                                      {"min", values.least},
                                      {"max", values.greatest},
                                      {"mean", values.mean},
                                      {"std", values.deviation},
                                      {"non_finite", values.non_finite}});
  }
  findings.lines.push_back(fmt::format("{}, with {}", count_of(std::ssize(tensors), "tensor"),
                                       count_of(non_finite, "non-finite element")));
  findings.json.set("non_finite", non_finite);
  findings.json.set("tensors", entries);
}

Findings inspect(const std::string& path) {
  const engine::Inspection inspection = engine::inspect_checkpoint(path);
  const checkpoint::Manifest& manifest = inspection.manifest;
  Json::Object facts = {{"path", inspection.path.string()},
                        {"writer", manifest.writer},
                        {"time", format_time(manifest.unix_seconds)},
                        {"ranks", manifest.ranks},
                        {"bytes", manifest.bytes()},
                        {"total_steps", manifest.progress.total_steps}};
  for (const auto& [name, count] : engine::counts_of(manifest.progress)) facts.emplace_back(name, count);
  const Json::Object identity = {{"model", manifest.identity.model},
                                 {"tokenizer", manifest.identity.tokenizer},
                                 {"data", manifest.identity.data}};
  Json::Object job;
  for (const checkpoint::SavedSetting& setting : manifest.settings)
    job.emplace_back(setting.key, setting.value);

  Findings findings = {.json = facts};
  for (const Json::Object* part : std::initializer_list<const Json::Object*>{&facts, &identity, &job}) {
    for (const auto& [name, value] : *part)
      findings.lines.push_back(
          fmt::format("{:26} {}", name, value.string() != nullptr ? *value.string() : value.dump()));
    findings.lines.emplace_back();
  }
  findings.json.set("identity", identity);
  findings.json.set("job", job);
  add_tensors(inspection, findings);
  return findings;
}

Findings verify(const std::string& path) {
  const engine::Verification result = engine::verify_checkpoint(path);
  Findings findings = {.lines = result.faults, .is_clean = result.faults.empty()};
  findings.lines.push_back(findings.is_clean
                               ? fmt::format("{} is sound: {} in {}", result.path.string(),
                                             format_bytes(result.bytes), count_of(result.files, "file"))
                               : fmt::format("{} is damaged", result.path.string()));
  findings.json = Json::Object{{"path", result.path.string()},
                               {"ok", findings.is_clean},
                               {"files", result.files},
                               {"bytes", result.bytes},
                               {"faults", Json::Array(result.faults.begin(), result.faults.end())}};
  return findings;
}

Findings diff(const std::string& first, const std::string& second) {
  const engine::Comparison result = engine::compare_checkpoints(first, second);
  Findings findings = {.json = Json::Object{{"first", result.first.string()},
                                            {"second", result.second.string()},
                                            {"same", result.is_same()}},
                       .is_clean = result.is_same()};
  for (const auto& [topic, values] :
       {std::pair{"settings", &result.settings}, {"progress", &result.progress}}) {
    Json::Array entries;
    for (const auto& [name, ours, theirs] : *values) {
      findings.lines.push_back(fmt::format("{:9} {}: {} and {}", topic, name, ours, theirs));
      entries.emplace_back(Json::Object{{"name", name}, {"first", ours}, {"second", theirs}});
    }
    findings.json.set(topic, entries);
  }
  Json::Array entries;
  for (const engine::Comparison::Tensor& tensor : result.tensors) {
    const std::string how =
        fmt::format("{}, by up to {:.3g}", count_of(tensor.elements, "element"), tensor.greatest);
    findings.lines.push_back(fmt::format("{:9} {} of {}: {}", "tensor", tensor.kind, tensor.name,
                                         tensor.mismatch.empty() ? how : tensor.mismatch));
    entries.emplace_back(Json::Object{{"name", tensor.name},
                                      {"kind", tensor.kind},
                                      {"mismatch", tensor.mismatch.empty() ? Json() : Json(tensor.mismatch)},
                                      {"elements", tensor.elements},
                                      {"max_difference", tensor.greatest}});
  }
  findings.json.set("tensors", entries);
  findings.lines.emplace_back(result.is_same() ? "The two hold the same state, bit for bit."
                                               : "The two states differ.");
  return findings;
}

Findings export_to(const engine::ExportRequest& request, const engine::Environment& environment,
                   Reporter& reporter) {
  const std::string source = engine::export_checkpoint(request, environment, reporter).string();
  return {{fmt::format("Exported {} to {}", source, request.out)},
          Json::Object{{"path", source}, {"out", request.out}}};
}

// A run folder stands for the newest checkpoint in it, but a host's levels may be further.
void mention_newer(const std::filesystem::path& path, const engine::Environment& environment,
                   Reporter& reporter) {
  if (path.empty() || !engine::RunRecord::of(path)) return;
  const std::vector<engine::ListedCheckpoint> all = engine::list_checkpoints(path, environment);
  const auto is_as_new = [&](const engine::ListedCheckpoint& other) {
    return other.level == checkpoint::Level::run && other.step == all.back().step;
  };
  if (all.empty() || std::ranges::any_of(all, is_as_new)) return;
  reporter.notice(fmt::format("The run's newest checkpoint, of step {}, is only in {}. To use it, name {}.",
                              all.back().step, name_of(all.back().level), all.back().path.string()));
}

Findings run(const Invocation& invocation, const engine::Environment& environment, Reporter& reporter) {
  const std::string& path = invocation.checkpoint;
  if (invocation.command != Invocation::Command::ckpt_list) {
    for (const std::string& named :
         {path, invocation.other_checkpoint, std::string(invocation.export_.checkpoint)})
      mention_newer(named, environment, reporter);
  }
  switch (invocation.command) {
    case Invocation::Command::ckpt_list:
      return list(path, environment);
    case Invocation::Command::ckpt_inspect:
      return inspect(path);
    case Invocation::Command::ckpt_verify:
      return verify(path);
    case Invocation::Command::ckpt_diff:
      return diff(path, invocation.other_checkpoint);
    default:
      return export_to(invocation.export_, environment, reporter);
  }
}

}  // namespace

CommandOutput run_checkpoint_command(const Invocation& invocation, const engine::Environment& environment,
                                     Reporter& reporter) {
  const Findings findings = run(invocation, environment, reporter);
  if (invocation.json) return {findings.json.dump() + '\n', findings.is_clean};
  CommandOutput output = {.is_clean = findings.is_clean};
  for (const std::string& line : findings.lines) output.text += neutralize_line(line) + '\n';
  return output;
}

}  // namespace strata::launcher
