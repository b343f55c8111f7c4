#pragma once

// As much of Markdown as the manual uses.

#include <filesystem>
#include <string>
#include <vector>

namespace strata::docs {

using Lines = std::vector<std::string>;

struct Block {
  std::string origin;  // "docs/data.md:14"
  std::string language;
  Lines lines;  // without the fence's indentation
};

struct Page {
  std::filesystem::path path;
  Lines prose;  // all lines, with those of fenced blocks left empty
  std::vector<Block> blocks;
};

// A fence that is never closed is an Error.
Page read_page(const std::filesystem::path& path);

// As GitHub makes them of the headings.
Lines anchors_of(const Page& page);

// Those of a shell block, a line each: continued lines are joined, and each keeps its comment.
Lines commands_of(const Lines& lines);

// What the first group of `pattern` holds at each match.
Lines find_all(const std::string& text, const std::string& pattern);
bool has_match(const std::string& text, const std::string& pattern);
std::string replace_all(const std::string& text, const std::string& pattern, const std::string& by);

}  // namespace strata::docs
