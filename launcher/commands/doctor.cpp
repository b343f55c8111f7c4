#include "engine/doctor.h"
#include "launcher/commands/commands.h"

namespace strata::launcher {

int run_doctor(const Invocation& invocation, const engine::Environment& /*process*/) {
  Console console = console_on_standard_error();
  bool all_ok = true;
  std::string lines;
  Json::Array findings;
  for (const engine::Finding& finding : engine::diagnose(console)) {
    all_ok = all_ok && finding.ok;
    lines += fmt::format("{:<6} {:<9} {}\n", finding.ok ? "ok" : "FAULT", finding.topic,
                         neutralize_line(finding.text));
    findings.emplace_back(Json::Object{{"topic", finding.topic}, {"text", finding.text}, {"ok", finding.ok}});
  }
  const Json json = Json::Object{{"ok", all_ok}, {"findings", findings}};
  print_result(invocation.json ? json.dump() + '\n' : lines);
  return all_ok ? kFinished : kFailed;
}

}  // namespace strata::launcher
