#include <algorithm>

#include "core/json.h"
#include "core/text.h"
#include "engine/folder/run_record.h"
#include "launcher/commands/commands.h"
#include "models/files/safetensors.h"

namespace strata::launcher {
namespace {

constexpr const char* kIsoTime = "%Y-%m-%dT%H:%M:%SZ";

// What a command found, for people and for programs.
struct Findings {
  std::vector<std::string> lines;
  Json json;
  bool is_clean = true;
};

int print_findings(const Findings& findings, bool as_json) {
  std::string text;
  for (const std::string& line : findings.lines) text += neutralize_line(line) + '\n';
  print_result(as_json ? findings.json.dump() + '\n' : text);
  return findings.is_clean ? kFinished : kFailed;
}

// A run folder stands for the newest checkpoint in it, but a host's levels may be further.
void mention_newer(const std::filesystem::path& path, const engine::Environment& environment) {
  if (path.empty() || !engine::RunRecord::of(path)) return;
  const std::vector<engine::ListedCheckpoint> all = engine::list_checkpoints(path, environment);
  const auto is_as_new = [&](const engine::ListedCheckpoint& other) {
    return other.level == checkpoint::Level::run && other.step == all.back().step;
  };
  if (all.empty() || std::ranges::any_of(all, is_as_new)) return;
  console_on_standard_error().notice(
      fmt::format("The run's newest checkpoint, of step {}, is only in {}. To use it, name {}.",
                  all.back().step, name_of(all.back().level), all.back().path.string()));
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

}  // namespace

int run_ckpt_list(const Invocation& invocation, const engine::Environment& process) {
  constexpr const char* kLevelNames[] = {"memory", "local", "run"};
  Findings findings;
  Json::Array entries;
  for (const engine::ListedCheckpoint& each : engine::list_checkpoints(invocation.path, process)) {
    const char* level = kLevelNames[static_cast<int>(each.level)];
    const std::string time = each.unix_seconds != 0 ? format_utc(each.unix_seconds, kIsoTime) : "";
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
  if (entries.empty()) findings.lines.push_back(fmt::format("{} has no checkpoint yet.", invocation.path));
  findings.json = Json::Object{{"checkpoints", entries}};
  return print_findings(findings, invocation.json);
}

int run_ckpt_inspect(const Invocation& invocation, const engine::Environment& process) {
  mention_newer(invocation.path, process);
  const engine::Inspection inspection = engine::inspect_checkpoint(invocation.path);
  const checkpoint::Manifest& manifest = inspection.manifest;
  Json::Object facts = {{"path", inspection.path.string()},
                        {"writer", manifest.writer},
                        {"time", format_utc(manifest.unix_seconds, kIsoTime)},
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
  return print_findings(findings, invocation.json);
}

int run_ckpt_verify(const Invocation& invocation, const engine::Environment& process) {
  mention_newer(invocation.path, process);
  const engine::Verification result = engine::verify_checkpoint(invocation.path);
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
  return print_findings(findings, invocation.json);
}

int run_ckpt_diff(const Invocation& invocation, const engine::Environment& process) {
  mention_newer(invocation.path, process);
  mention_newer(invocation.other_path, process);
  const engine::Comparison result = engine::compare_checkpoints(invocation.path, invocation.other_path);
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
  return print_findings(findings, invocation.json);
}

int run_ckpt_export(const Invocation& invocation, const engine::Environment& process) {
  const engine::ExportRequest& request = invocation.export_;
  mention_newer(request.checkpoint, process);
  Console console = console_on_standard_error();
  const std::string source = engine::export_checkpoint(request, process, console).string();
  const Findings findings = {.lines = {fmt::format("Exported {} to {}", source, request.out)},
                             .json = Json::Object{{"path", source}, {"out", request.out}}};
  return print_findings(findings, invocation.json);
}

}  // namespace strata::launcher
