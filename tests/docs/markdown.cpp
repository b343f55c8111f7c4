#include "tests/docs/markdown.h"

#include <map>
#include <regex>

#include "core/error.h"
#include "tests/support.h"

namespace strata::docs {
namespace {

const std::regex& compiled(const std::string& pattern) {
  static std::map<std::string, std::regex> known;
  return known.try_emplace(pattern, pattern).first->second;
}

}  // namespace

Page read_page(const std::filesystem::path& path) {
  Page page{.path = path};
  std::string fence;  // of the open block
  size_t indent = 0;
  for (const std::string& line : split_lines(contents_of(path))) {
    const Lines marks = find_all(line, "^ *(`{3,}|~{3,})");
    page.prose.push_back(fence.empty() && marks.empty() ? line : "");
    if (fence.empty() && !marks.empty()) {
      fence = marks.front();
      indent = line.find(fence);
      page.blocks.push_back({.origin = fmt::format("{}:{}", path.string(), page.prose.size()),
                             .language = line.substr(indent + fence.size())});
    } else if (marks == Lines{fence}) {
      fence.clear();
    } else if (!fence.empty()) {
      page.blocks.back().lines.push_back(
          line.substr(std::min({indent, line.find_first_not_of(' '), line.size()})));
    }
  }
  if (!fence.empty()) throw Error("{}: the block is never closed.", page.blocks.back().origin);
  return page;
}

Lines anchors_of(const Page& page) {
  Lines anchors;
  std::map<std::string, int> seen;
  for (const std::string& line : page.prose) {
    for (std::string title : find_all(line, "^#+ (.*)")) {
      for (char& letter : title) letter = letter == ' ' ? '-' : static_cast<char>(std::tolower(letter));
      title = replace_all(title, R"([^\w-])", "");
      const int earlier = seen[title]++;
      anchors.push_back(earlier == 0 ? title : fmt::format("{}-{}", title, earlier));
    }
  }
  return anchors;
}

Lines commands_of(const Lines& lines) {
  Lines commands;
  for (const std::string& line : lines) {
    const std::string text = replace_all(line, "^ +", "");
    if (!commands.empty() && commands.back().ends_with('\\')) {
      commands.back().pop_back();
      commands.back() += text;
    } else if (!text.empty() && !text.starts_with('#')) {
      commands.push_back(text);
    }
  }
  return commands;
}

Lines find_all(const std::string& text, const std::string& pattern) {
  return {std::sregex_token_iterator(text.begin(), text.end(), compiled(pattern), 1),
          std::sregex_token_iterator()};
}

bool has_match(const std::string& text, const std::string& pattern) {
  return std::regex_search(text, compiled(pattern));
}

std::string replace_all(const std::string& text, const std::string& pattern, const std::string& by) {
  return std::regex_replace(text, compiled(pattern), by);
}

}  // namespace strata::docs
