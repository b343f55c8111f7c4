#include "data/readers/format.h"

#include <algorithm>
#include <cctype>
#include <string>

#include "data/tokenizer/unicode.h"

namespace strata {
namespace {

using namespace std::string_view_literals;

constexpr Format kText{"text", open_text};
constexpr Format kJsonl{"jsonl", open_jsonl};

constexpr std::string_view kTextExtensions = ".txt .text .md";
constexpr std::string_view kJsonlExtensions = ".jsonl .ndjson .jsonlines .json";

struct Unsupported {
  std::string_view what;
  std::string_view signature;   // the file's first bytes, if they tell
  std::string_view extensions;  // with spaces between
  std::string_view way_out;
};

constexpr std::string_view kDecompress = "Decompress it first.";
constexpr std::string_view kConvert =
    R"(Convert it to JSON Lines, with a "text" or "input_ids" field in each row.)";

constexpr Unsupported kUnsupported[] = {
    {"a Git LFS pointer", "version https://git-lfs", "", "Run `git lfs pull` to get the file itself."},
    {"UTF-32 text", "\xff\xfe\0\0"sv, "", "Convert it with `iconv -f UTF-32 -t UTF-8`."},
    {"UTF-32 text", "\0\0\xfe\xff"sv, "", "Convert it with `iconv -f UTF-32 -t UTF-8`."},
    {"UTF-16 text", "\xff\xfe", "", "Convert it with `iconv -f UTF-16 -t UTF-8`."},
    {"UTF-16 text", "\xfe\xff", "", "Convert it with `iconv -f UTF-16 -t UTF-8`."},
    {"compressed with gzip", "\x1f\x8b", ".gz .tgz", kDecompress},
    {"compressed with zstd", "\x28\xb5\x2f\xfd", ".zst .zstd", kDecompress},
    {"compressed with xz", "\xfd\x37zXZ", ".xz", kDecompress},
    {"compressed with bzip2", "BZh91AY&SY", ".bz2", kDecompress},
    {"a zip archive or an Office document", "PK\x03\x04", ".zip .xlsx .docx", "Extract the text first."},
    {"a tar archive", "", ".tar", "Unpack it first."},
    {"a PDF document", "%PDF-", "", "Extract the text first."},
    {"an RTF document", "{\\rtf1", "", "Save it as plain text."},
    {"Parquet", "PAR1\x15", ".parquet", kConvert},
    {"Arrow", "ARROW1\0"sv, ".arrow .feather", kConvert},
    {"HDF5", "\x89HDF", ".h5 .hdf5", kConvert},
    {"a CSV or TSV table", "", ".csv .tsv", kConvert},
    {"binary token data", "MMIDIDX\0"sv, ".bin .idx .npy", kConvert},
};

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

bool has_extension(const std::filesystem::path& path, std::string_view extensions) {
  return path.has_extension() &&
         fmt::format("{} ", extensions).find(lower_case(path.extension()) + " ") != std::string::npos;
}

[[noreturn]] void refuse(const File& file, std::string_view what, std::string_view way_out) {
  throw InputError("{}: the file is {}, which Strata does not read. {}", file.path().string(), what, way_out);
}

std::string_view skip_space(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of(" \t\r\n")));
}

// Whether the text opens a JSON object in which a row's field soon follows.
bool starts_with_row(std::string_view text) {
  if (!text.starts_with('{') || !skip_space(text.substr(1)).starts_with('"')) return false;
  for (const std::string_view field :
       {"text", "input_ids", "messages", "conversations", "instruction", "prompt"}) {
    const std::string key = fmt::format("\"{}\"", field);
    for (size_t at = 0; (at = text.find(key, at)) != std::string_view::npos; at += key.size()) {
      if (skip_space(text.substr(at + key.size())).starts_with(':')) return true;
    }
  }
  return false;
}

}  // namespace

Format detect_format(const File& file, Reporter& reporter) {
  constexpr int64_t kHeadBytes = 4096;
  std::string head(std::min(file.size(), kHeadBytes), '\0');
  file.read_at(0, head.data(), std::ssize(head));
  for (const Unsupported& format : kUnsupported) {
    if (!format.signature.empty() && head.starts_with(format.signature))
      refuse(file, format.what, format.way_out);
  }
  for (const Unsupported& format : kUnsupported) {
    if (has_extension(file.path(), format.extensions)) refuse(file, format.what, format.way_out);
  }
  // A stray zero is a character like any other; UTF-16 and binary files are full of them.
  if (const int64_t zeros = std::count(head.begin(), head.end(), '\0');
      zeros > 1 && zeros * 50 > std::ssize(head)) {
    refuse(file, "binary data or UTF-16 text", "Save it as UTF-8.");
  }
  if (head.starts_with(kByteOrderMark)) head.erase(0, kByteOrderMark.size());
  const std::string_view start = skip_space(head);
  const bool is_named_json = has_extension(file.path(), kJsonlExtensions);
  if (start.starts_with('[') && (is_named_json || starts_with_row(skip_space(start.substr(1))))) {
    refuse(file, "a JSON array", "Write one object per line, for example with `jq -c '.[]'`.");
  }
  if (is_named_json) return kJsonl;
  if (!starts_with_row(start)) return kText;
  reporter.notice(
      fmt::format("{} starts with a JSON row, so it is read as JSON Lines.", file.path().string()));
  return kJsonl;
}

bool has_data_name(const std::filesystem::path& path) {
  const std::string stem = lower_case(path.stem());
  for (const std::string_view about_data : {"readme", "license", "dataset_info", "dataset_infos"}) {
    if (stem == about_data) return false;
  }
  return has_extension(path, kTextExtensions) || has_extension(path, kJsonlExtensions) ||
         std::any_of(std::begin(kUnsupported), std::end(kUnsupported),
                     [&](const Unsupported& format) { return has_extension(path, format.extensions); });
}

}  // namespace strata
