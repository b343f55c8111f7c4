#include "tests/docs/mentions.h"

#include <fmt/core.h>

#include <algorithm>

#include "tests/docs/stand_ins.h"
#include "tests/support.h"

namespace strata::docs {
namespace {

constexpr const char* kFlag = R"((?:^|[\s\["'(|`])(--?[A-Za-z][\w-]*))";

// With the modules beside it that it imports, since the benchmarks share their options.
std::string source_of(const fs::path& script) {
  std::string source = contents_of(script);
  for (const std::string& name : find_all(source, R"(\n(?:import|from) (\w+))")) {
    const fs::path module = script.parent_path() / (name + ".py");
    if (fs::exists(module)) source += contents_of(module);
  }
  return source;
}

bool is_build_option(const std::string& flag) {
  if (!flag.starts_with("-DSTRATA_")) return false;
  std::string text = contents_of("CMakeLists.txt");
  for (const char* folder : {"cmake", "core", "data", "examples"}) {
    for (const fs::path& file : fs::recursive_directory_iterator(folder))
      if (file.extension() == ".cmake" || file.filename() == "CMakeLists.txt") text += contents_of(file);
  }
  return has_match(text, flag.substr(2) + R"(\b)");
}

Lines check_flags(const std::string& command, const Lines& known) {
  Lines faults;
  for (const std::string& flag : find_all(command, kFlag)) {
    if (std::ranges::count(known, flag) == 0 && !is_build_option(flag))
      faults.push_back(fmt::format("{} is no known flag in `{}`", flag, command));
  }
  return faults;
}

Lines check_script(const std::string& command) {
  const fs::path script = command.substr(0, command.find(' '));
  if (!fs::is_regular_file(script) ||
      (fs::status(script).permissions() & fs::perms::owner_exec) == fs::perms{})
    return {fmt::format("{} is no script that can be run", script.string())};
  const std::string source = source_of(script);
  // Python declares its flags, and a shell script lists them in its opening comment.
  const bool is_python = has_match(source.substr(0, source.find('\n')), "python");
  return check_flags(command, is_python ? find_all(source, R"re(add_argument\(\s*"(-[\w-]+)")re")
                                        : find_all(source.substr(0, source.find("\nset ")), kFlag));
}

Lines check_link(const Page& page, const std::string& link) {
  if (link.starts_with("https://")) return {};
  const size_t mark = link.find('#');
  const fs::path target = mark == 0 ? page.path : page.path.parent_path() / link.substr(0, mark);
  if (!fs::exists(target)) return {fmt::format("the link {} leads to no file", link)};
  if (mark != std::string::npos &&
      std::ranges::count(anchors_of(read_page(target)), link.substr(mark + 1)) == 0)
    return {fmt::format("the link {} leads to no heading", link)};
  return {};
}

Lines check_code(const std::string& code) {
  if (has_match(code, kScripts) && code.find(' ') != std::string::npos) return check_script(code);
  const bool is_path =
      has_match(code, R"(^(\.ci|benchmarks|checkpoint|cmake|configs|core|data|docs|engine|examples|)"
                      R"(launcher|models|offload|parallel|planner|scripts|tests)/[\w./-]*$)");
  if (is_path && !fs::exists(code)) return {fmt::format("{} does not exist", code)};
  return {};
}

}  // namespace

Lines check_prose(const Page& page) {
  Lines faults;
  for (size_t i = 0; i < page.prose.size(); ++i) {
    const auto note = [&](const Lines& found) {
      for (const std::string& fault : found)
        faults.push_back(fmt::format("{}:{}: {}", page.path.string(), i + 1, fault));
    };
    for (const std::string& link : find_all(page.prose[i], R"(\]\(([^)]*)\))")) note(check_link(page, link));
    for (const std::string& code : find_all(page.prose[i], "`([^`]*)`")) note(check_code(code));
  }
  return faults;
}

Lines check_unrun_command(const std::string& command) {
  if (has_match(command, kScripts)) return check_script(command);
  for (const auto& [program, flags] : kOtherPrograms) {
    if (command.substr(0, command.find(' ')) == program) return check_flags(command, find_all(flags, kFlag));
  }
  return {fmt::format("tests/docs/stand_ins.h has no rule for `{}`", command)};
}

}  // namespace strata::docs
