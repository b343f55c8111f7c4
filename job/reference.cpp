#include "job/reference.h"

#include <fmt/core.h>

#include <algorithm>

#include "job/keys.h"

namespace strata::job {
namespace {

constexpr size_t kHelpWidth = 100;
constexpr size_t kHelpIndent = 6;

std::string default_text(const JobKey& key) {
  const Setting value = key.default_value();
  return value.is_empty() ? "" : to_flow_yaml(value);
}

std::string indent_and_wrap(std::string_view text) {
  constexpr size_t kRoom = kHelpWidth - kHelpIndent;
  std::string lines;
  while (!text.empty()) {
    const size_t length = text.size() <= kRoom ? text.size() : std::min(text.rfind(' ', kRoom), text.size());
    lines += fmt::format("{:{}}{}\n", "", kHelpIndent, text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return lines;
}

}  // namespace

std::string job_keys_as_help() {
  std::string help = "Job keys, with their defaults:\n";
  for (const JobKey& key : job_keys()) {
    const std::string usual = default_text(key);
    help += fmt::format("  {}{}{}\n", key.name, usual.empty() ? "" : "=", usual);
    help += indent_and_wrap(fmt::format("{} Takes {}.", key.meaning, key.type.accepts));
  }
  return help;
}

std::string job_keys_as_markdown() {
  std::string table = "| Key | Default | Takes | Meaning |\n|---|---|---|---|\n";
  for (const JobKey& key : job_keys()) {
    const std::string usual = default_text(key);
    table += fmt::format("| `{}` | {} | {} | {} |\n", key.name, usual.empty() ? "" : "`" + usual + "`",
                         key.type.accepts, key.meaning);
  }
  return table;
}

}  // namespace strata::job
