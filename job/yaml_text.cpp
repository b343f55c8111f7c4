#include "job/yaml_text.h"

#include <utf8proc.h>

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "core/text_decoder.h"

namespace strata::job {
namespace {

// Text pasted from a web page has spaces that YAML takes for letters, and that nobody can see in a message.
void check_spaces(std::string_view line, std::string_view origin) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(line.data());
  bool in_word = false;
  for (size_t offset = 0; offset < line.size() && (in_word || line[offset] != '#');) {
    int32_t code = 0;
    const auto length = utf8proc_iterate(bytes + offset, static_cast<ssize_t>(line.size() - offset), &code);
    if (length <= 0) return;
    offset += length;
    const utf8proc_category_t category = utf8proc_category(code);
    const bool is_odd = code > 0x7f && (category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_CF);
    if (is_odd && (!in_word || offset == line.size())) {
      throw InputError("{}: the line has the invisible character U+{:04X}. Use ordinary spaces.", origin,
                       code);
    }
    in_word = code != ' ' && code != '\t' && code != ':';
  }
}

void check_line(std::string_view line, bool indentation_matters, std::string_view origin) {
  const auto is_control = [](unsigned char letter) { return letter < 0x20 && letter != '\t'; };
  if (const auto* found = std::find_if(line.begin(), line.end(), is_control); found != line.end()) {
    throw InputError("{}: the line has the control character {}. A job file is YAML text in UTF-8.", origin,
                     quote({found, 1}));
  }
  const size_t start = line.find_first_not_of(" \t");
  if (indentation_matters && start != std::string_view::npos && line[start] != '#' &&
      line.find('\t') < start) {
    throw InputError("{}: the line is indented with a tab, which YAML does not allow. Use spaces.", origin);
  }
  check_spaces(line, origin);
}

}  // namespace

std::string to_utf8(std::string_view bytes, std::string_view source) {
  return TextDecoder("", std::string(source), "Save the file as UTF-8.").decode(std::string(bytes), true);
}

std::string to_yaml_text(std::string_view bytes, std::string_view source) {
  const std::string whole = to_utf8(bytes, source);
  const size_t start = whole.find_first_not_of(" \t\r\n");
  const bool is_json = start != std::string::npos && whole[start] == '{';
  std::string text;
  std::string_view rest = whole;
  for (int64_t number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    check_line(line, !is_json, fmt::format("{}:{}", source, number));
    if (line.find_first_not_of(" \t") != std::string_view::npos) text += line;
    text += '\n';
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<size_t>(rest.size(), 1));
  }
  return text;
}

}  // namespace strata::job
