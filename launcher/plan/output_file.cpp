#include "launcher/plan/output_file.h"

#include "core/error.h"
#include "core/file.h"
#include "core/io/checksum.h"
#include "core/text.h"
#include "job/paths.h"

namespace strata::launcher {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostOutputBytes = int64_t{256} << 20;

std::string first_line_for(const OutputKind& kind, std::string_view rest) {
  const std::string mark = fmt::format("A {} by Strata, format 1, checksum {:016x}", kind.name,
                                       checksum(std::as_bytes(std::span(rest))));
  return kind.is_json ? fmt::format("{{\"otherData\": {{\"source\": \"{}\"}},\n", mark)
                      : fmt::format("# {}\n", mark);
}

bool may_replace(const OutputKind& kind, const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  if (!fs::exists(status)) return true;
  if (!fs::is_regular_file(status) || fs::file_size(path, error) > kMostOutputBytes) return false;
  const std::string text = read_file(path, kMostOutputBytes);
  return text.empty() ||
         text.starts_with(first_line_for(kind, std::string_view(text).substr(text.find('\n') + 1)));
}

}  // namespace

void check_output(const OutputKind& kind, const fs::path& path, std::initializer_list<fs::path> others) {
  if (path.empty()) return;
  const std::string given = fmt::format("{} is {}", kind.option, quote(path.string()));
  if (is_folder(path) || !is_folder(fs::absolute(path).parent_path()))
    throw InputError("{}, but it takes a file in a folder that exists.", given);
  std::error_code error;
  for (const fs::path& other : others) {
    if (!other.empty() &&
        (fs::equivalent(path, other, error) || job::absolute_path(path) == job::absolute_path(other)))
      throw InputError("{}, which this command also uses for something else. Choose another file.", given);
  }
  if (!may_replace(kind, path)) {
    throw InputError(
        "{}, which exists, and is not an earlier {} as Strata wrote it. Choose another file, or remove it.",
        given, kind.name);
  }
}

void write_output(const OutputKind& kind, const fs::path& path, std::string_view text) {
  check_output(kind, path);
  if (kind.is_json) text.remove_prefix(1);  // the first line opens the object
  write_file_atomically(path, first_line_for(kind, text).append(text));
}

}  // namespace strata::launcher
