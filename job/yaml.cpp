#include "job/yaml.h"

#include <utf8proc.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <optional>
#include <sstream>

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

// The bytes of a YAML file, as any editor saves them, turned into UTF-8 with \n line ends and no byte-order
// mark. What a parser would misread, such as a tab in the indentation, is an InputError with `source` and the
// line.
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

// Builds Settings from the parser's events. yaml-cpp's own tree would not stop at our limits.
class Builder : public YAML::EventHandler {
 public:
  explicit Builder(std::string_view source) : source_(source) {}

  Setting take() { return std::move(root_); }
  int last_line() const { return last_line_; }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // At a stray comma the parser would start empty documents for ever.
    if (mark.pos == document_position_) throw YAML::ParserException(mark, "unexpected character");
    document_position_ = mark.pos;
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!open_.empty()) add(start({}, mark.line), anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw InputError("{}: an alias refers to itself.", origin(mark.line));
    add(expand(found->second, mark.line, open_.size()), YAML::NullAnchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    check_tag(tag, mark);
    const bool is_text = tag == "!" || tag == "tag:yaml.org,2002:str";
    add(start(is_text ? Setting::quoted(value) : Setting::bare(value), mark.line), anchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(Setting::Kind::list, mark, tag, anchor);
  }
  void OnSequenceEnd() override { close(); }

  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(Setting::Kind::map, mark, tag, anchor);
  }
  void OnMapEnd() override { close(); }

 private:
  struct Container {
    Setting setting;
    YAML::anchor_t anchor;
    std::optional<Setting> key;  // of a map, while it waits for the value
  };

  std::string origin(int line) const { return fmt::format("{}:{}", source_, line + 1); }

  void check_tag(const std::string& tag, const YAML::Mark& mark) const {
    for (const char* type : {"str", "int", "float", "bool", "seq", "map"}) {
      if (tag == fmt::format("tag:yaml.org,2002:{}", type)) return;
    }
    if (tag.size() > 1) {
      throw InputError("{}: the YAML tag {} is not supported. Write the value itself.", origin(mark.line),
                       quote(tag));
    }
  }

  void check_depth(size_t depth, int line) const {
    if (depth >= kMaxYamlDepth) {
      throw InputError("{}: the value is nested more than {} levels deep.", origin(line), kMaxYamlDepth);
    }
  }

  // Counts a new value against the limits.
  Setting start(Setting value, int line) {
    if (open_.empty() && root_.kind != Setting::Kind::null) {
      throw InputError(
          "{}: a second YAML document starts here. A job file is one document: remove the '---' above, "
          "or indent the line as its neighbours are.",
          origin(line));
    }
    bytes_ += static_cast<int64_t>(value.text.size() + value.name.size());
    if (++values_ > kMaxYamlValues || bytes_ > kMaxYamlBytes) {
      throw InputError("{}: with aliases expanded, the file passes the limit of {} values or {}.",
                       origin(line), kMaxYamlValues, format_bytes(kMaxYamlBytes));
    }
    value.origin = origin(line);
    last_line_ = line;
    return value;
  }

  Setting expand(const Setting& anchored, int line, size_t depth) {
    if (!anchored.items.empty()) check_depth(depth, line);
    Setting copy = start({.kind = anchored.kind,
                          .text = anchored.text,
                          .is_quoted = anchored.is_quoted,
                          .name = anchored.name},
                         line);
    for (const Setting& item : anchored.items) copy.items.push_back(expand(item, line, depth + 1));
    return copy;
  }

  void open(Setting::Kind kind, const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor) {
    check_tag(tag, mark);
    check_depth(open_.size(), mark.line);
    open_.push_back({start({.kind = kind}, mark.line), anchor});
  }

  void close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    add(std::move(container.setting), container.anchor);
  }

  void add(Setting value, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    if (open_.empty()) {
      root_ = std::move(value);
      return;
    }
    Container& parent = open_.back();
    if (parent.setting.kind == Setting::Kind::map && !parent.key) {
      if (value.kind != Setting::Kind::scalar) throw InputError("{}: a key must be a word.", value.origin);
      if (value.text == "<<") {
        throw InputError("{}: the merge key << is not supported. Write the keys out.", value.origin);
      }
      parent.key = std::move(value);
      return;
    }
    if (parent.key) {
      value.name = std::move(parent.key->text);
      value.origin = std::move(parent.key->origin);
      parent.key.reset();
    }
    parent.setting.items.push_back(std::move(value));
  }

  std::string_view source_;
  Setting root_;
  std::vector<Container> open_;
  std::map<YAML::anchor_t, Setting> anchors_;
  int64_t values_ = 0;
  int64_t bytes_ = 0;
  int last_line_ = 0;  // from 0, as are the parser's
  int document_position_ = -1;
};

std::string line_of(const std::string& text, int index) {
  std::istringstream lines(text);
  std::string line;
  for (int i = 0; i <= index; ++i) std::getline(lines, line);
  return line;
}

std::string explain(const std::string& cause) {
  namespace causes = YAML::ErrorMsg;
  if (cause == causes::DOC_IN_SCALAR || cause == causes::EOF_IN_SCALAR) return "a quote is not closed";
  if (cause == causes::END_OF_SEQ_FLOW) return "a [ is not closed";
  if (cause == causes::END_OF_MAP_FLOW) return "a { is not closed";
  if (cause == causes::UNKNOWN_ANCHOR || cause == causes::ALIAS_NOT_FOUND || cause == causes::CHAR_IN_ALIAS) {
    return "a * starts an alias, and there is no such anchor. Put a glob in quotes";
  }
  if (cause == causes::MAP_VALUE || cause == causes::END_OF_MAP) {
    return "check the indentation here and above, and that a colon and a space follow each key";
  }
  return cause;
}

}  // namespace

std::string to_utf8(std::string_view bytes, std::string_view source) {
  return TextDecoder("", std::string(source), "Save the file as UTF-8.").decode(std::string(bytes), true);
}

Setting parse_yaml(std::string_view bytes, std::string_view source) {
  const std::string text = to_yaml_text(bytes, source);
  // Without the end-of-document line, yaml-cpp lets an unclosed quote swallow the rest of the file.
  std::istringstream stream(text + "...\n");
  Builder builder(source);
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    const bool is_past_end = error.mark.line >= std::count(text.begin(), text.end(), '\n');
    const int line = is_past_end || error.mark.is_null() ? builder.last_line() : error.mark.line;
    throw InputError("{}:{}: not valid YAML {} {}: {}.", source, line + 1, is_past_end ? "at or after" : "at",
                     quote(line_of(text, line)), explain(error.msg));
  }
  return builder.take();
}

}  // namespace strata::job
