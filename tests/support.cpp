#include "tests/support.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

namespace strata {

std::string contents_of(const fs::path& file) {
  return read_file(file, int64_t{1} << 30);
}

Words names_in(const fs::path& folder) {
  Words names;
  for (const fs::path& path : fs::directory_iterator(folder)) names.push_back(path.filename());
  std::ranges::sort(names);
  return names;
}

Words split_lines(const std::string& text) {
  Words lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::string join_lines(const Words& lines) {
  return fmt::format("{}", fmt::join(lines, "\n"));
}

std::string to_utf16(const std::u16string& text, bool is_big_endian) {
  std::string bytes;
  for (const char16_t unit : u'\ufeff' + text) {
    const auto low = static_cast<char>(unit & 0xff), high = static_cast<char>(unit >> 8);
    bytes += {is_big_endian ? high : low, is_big_endian ? low : high};
  }
  return bytes;
}

testing::AssertionResult mentions(std::string_view text, Phrases parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string_view::npos) {
      return testing::AssertionFailure() << '"' << part << "\" is missing from: " << text;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult refused(const std::function<void()>& action, Phrases parts) {
  try {
    action();
  } catch (const InputError& error) {
    return mentions(error.what(), parts);
  }
  return testing::AssertionFailure() << "the input was accepted";
}

testing::AssertionResult fails(const std::function<void()>& action, Phrases parts) {
  try {
    action();
  } catch (const InputError& error) {
    return testing::AssertionFailure() << "an InputError: " << error.what();
  } catch (const Error& error) {
    return mentions(error.what(), parts);
  }
  return testing::AssertionFailure() << "nothing failed";
}

}  // namespace strata
