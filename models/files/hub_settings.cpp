// The environment variables of huggingface_hub, read as it reads them.

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "core/error.h"
#include "core/file.h"
#include "core/text.h"
#include "models/files/hub.h"

namespace strata::models {
namespace {

std::string trimmed(std::string text) {
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  return text.erase(0, text.find_first_not_of(" \t\r\n"));
}

// The first of these variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names, const std::string& otherwise = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value && *value != 0) return value;
  }
  return otherwise;
}

// Python's os.path.expanduser: ~ and ~USER.
std::string expand_user(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1), home = variable({"HOME"});
  if (user.empty() && !home.empty()) return home + path.substr(end);
  const passwd* account = user.empty() ? ::getpwuid(::getuid()) : ::getpwnam(user.c_str());
  return account != nullptr ? account->pw_dir + path.substr(end) : path;
}

// Python's os.path.expandvars: $NAME and ${NAME}. One that is not set stays as it is.
std::string expand_variables(std::string path) {
  for (size_t at = 0; (at = path.find('$', at)) != std::string::npos;) {
    const bool is_braced = path[at + 1] == '{';
    const size_t first = at + (is_braced ? 2 : 1);
    size_t end = first;
    while (std::isalnum(static_cast<unsigned char>(path[end])) || path[end] == '_') ++end;
    const char* value = std::getenv(path.substr(first, end - first).c_str());
    if (value == nullptr || (is_braced && path[end] != '}')) {
      at = end;
      continue;
    }
    path.replace(at, end + (is_braced ? 1 : 0) - at, value);
    at += std::string_view(value).size();
  }
  return path;
}

std::filesystem::path path_variable(std::initializer_list<const char*> names, const std::string& otherwise) {
  return expand_variables(expand_user(variable(names, otherwise)));
}

bool flag_variable(std::initializer_list<const char*> names) {
  const std::string text = to_lower(variable(names));
  return text == "1" || text == "on" || text == "yes" || text == "true";
}

// 0 unless it is a positive number.
std::chrono::seconds seconds_variable(const char* name) {
  return std::chrono::seconds(std::clamp(std::strtol(variable({name}).c_str(), nullptr, 10), 0L, 86'400L));
}

std::string stored_token(const std::filesystem::path& home) {
  std::string given = trimmed(variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}));
  if (!given.empty()) return given;
  try {
    return trimmed(read_file(path_variable({"HF_TOKEN_PATH"}, home / "token"), 4096));
  } catch (const InputError&) {
    return "";  // there is none, or it is another user's in a shared HF_HOME
  }
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const std::filesystem::path home =
      path_variable({"HF_HOME"}, variable({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
  HubSettings settings;
  settings.cache_folder = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  settings.endpoint = variable({"HF_ENDPOINT"}, settings.endpoint);
  settings.offline = flag_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  settings.ca_bundle = variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  settings.ca_folder = variable({"SSL_CERT_DIR"});
  if (const auto limit = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT"); limit.count() > 0)
    settings.stall_limit = limit;
  settings.stall_limit = std::max(settings.stall_limit, seconds_variable("HF_HUB_ETAG_TIMEOUT"));
  if (!flag_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) settings.token = stored_token(home);
  return settings;
}

}  // namespace strata::models
