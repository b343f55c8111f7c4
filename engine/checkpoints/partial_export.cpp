#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <csignal>

#include "checkpoint/folder.h"
#include "engine/checkpoints/export.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

std::string own_host_name() {
  char name[256] = {};
  ::gethostname(name, sizeof name - 1);
  return name;
}

// Version 0.1 wrote "OUT.PID.partial", a name that others use too, so it counts only for `out`.
bool is_abandoned_export(std::string_view name, std::string_view out) {
  if (!name.ends_with(checkpoint::kPartialSuffix)) return false;
  name.remove_suffix(checkpoint::kPartialSuffix.size());
  std::string_view host;
  if (const size_t at = name.rfind('@'); at != std::string_view::npos) {
    host = name.substr(at + 1);
    name = name.substr(0, at);
  }
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos) return false;
  pid_t process = 0;
  const char* end = name.data() + name.size();
  if (std::from_chars(name.data() + dot + 1, end, process).ptr != end || process <= 0) return false;

  const bool is_for_out = name.substr(0, dot) == out;
  const bool has_ended = process == ::getpid() || (::kill(process, 0) != 0 && errno == ESRCH);
  if (host == own_host_name()) return has_ended;
  return is_for_out && (has_ended || !host.empty());
}

}  // namespace

fs::path partial_export_path(const fs::path& out) {
  return fmt::format("{}.{}@{}{}", out.string(), ::getpid(), own_host_name(), checkpoint::kPartialSuffix);
}

void remove_abandoned_exports(const fs::path& out) {
  for (const std::string& name : real_file_system().list(out.parent_path())) {
    if (!is_abandoned_export(name, out.filename().string())) continue;
    // Renamed first, so that a writer that does live fails, and publishes nothing with files missing.
    std::error_code is_another_users;
    fs::rename(out.parent_path() / name, partial_export_path(out), is_another_users);
    fs::remove_all(partial_export_path(out), is_another_users);
  }
}

}  // namespace strata::engine
