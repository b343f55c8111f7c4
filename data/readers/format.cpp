#include "data/readers/format.h"

#include <algorithm>
#include <string>

#include "core/text.h"
#include "data/prepared.h"
#include "data/readers/byte_stream.h"
#include "data/readers/csv_header.h"
#include "data/readers/row_forms.h"
#include "data/readers/text_stream.h"
#include "data/text.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr Format kText{"text", open_text};
constexpr Format kJsonl{"jsonl", open_jsonl};
constexpr Format kJson{"json", open_json};
constexpr Format kCsv{"csv", open_csv};
constexpr Format kTsv{"tsv", open_tsv};
constexpr Format kTable{"table", open_table};
constexpr Format kHdf5{"hdf5", open_prepared};
constexpr Format kTokens{"tokens", nullptr};

constexpr std::string_view kCompressedExtensions = ".gz .gzip .zst .zstd";
constexpr std::string_view kTextExtensions = ".txt .text .md .csv .tsv";
constexpr std::string_view kJsonExtensions = ".jsonl .ndjson .jsonlines .json";

// A format that is not text, or that Strata does not read.
struct Binary {
  std::string_view what;
  std::string_view signature;   // the file's first bytes, if they tell
  std::string_view extensions;  // with spaces between
  std::string_view way_out;
  const Format* format = nullptr;
};

constexpr std::string_view kDecompress = "Decompress it first.";

constexpr Binary kBinaries[] = {
    {"Parquet", "PAR1\x15", ".parquet .pq", kDecompress, &kTable},
    {"Arrow", "ARROW1\0"sv, ".arrow .feather", kDecompress, &kTable},
    {"HDF5", "\x89HDF", ".h5 .hdf5", kDecompress, &kHdf5},
    {"token data", "", ".bin", kDecompress, &kTokens},
    {"a Git LFS pointer", "version https://git-lfs", "", "Run `git lfs pull` to get the file itself."},
    {"compressed with xz", "\xfd\x37zXZ", ".xz", kDecompress},
    {"compressed with bzip2", "BZh91AY&SY", ".bz2", kDecompress},
    {"a zip archive or an Office document", "PK\x03\x04", ".zip .xlsx .xls .docx",
     "Unpack it, or save it as CSV or text."},
    {"a tar archive", "", ".tar .tgz", "Unpack it first."},
    {"a PDF document", "%PDF-", "", "Extract the text first."},
    {"an RTF document", "{\\rtf1", "", "Save it as plain text."},
    {"a NumPy array", "\x93NUMPY", ".npy", "Write its ids to a .bin file with ndarray.tofile."},
    {"an index without its .bin file", "MMIDIDX\0"sv, ".idx", "Put the two in one folder."},
};

bool has_extension(const fs::path& path, std::string_view extensions) {
  return is_among(extensions, to_lower(path.extension().string()));
}

fs::path inner_name(const fs::path& path) {
  return has_extension(path, kCompressedExtensions) ? path.stem() : path.filename();
}

[[noreturn]] void refuse(const fs::path& path, std::string_view what, std::string_view way_out) {
  throw InputError("{}: the file is {}, which Strata does not read. {}", path.string(), what, way_out);
}

std::string_view skip_space(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of(" \t\r\n")));
}

// Whether the text opens a JSON object that is meant as a row, even if as one that will be refused. The
// exception is an indented object with no field of a row, such as a configuration in a corpus of code.
bool starts_with_row(std::string_view text, const RowOptions& options) {
  const bool is_list = text.starts_with('[');
  if (is_list) text = skip_space(text.substr(1));
  if (!text.starts_with('{') || !skip_space(text.substr(1)).starts_with('"')) return false;
  const bool is_indented = text.find('\n') < text.find('"');
  const bool must_be_rows = is_list || !is_indented || !options.columns.empty();
  for (size_t open = text.find('"'), close = 0, count = 0; (close = text.find('"', open + 1)) < text.size();
       open = close, ++count) {
    const bool is_key = skip_space(text.substr(close + 1)).starts_with(':');
    if (count == 0 && !is_key) return false;
    if (is_key &&
        (must_be_rows || starts_a_form(column_meant(text.substr(open + 1, close - open - 1), options))))
      return true;
  }
  return false;
}

const Binary* find_binary(std::string_view head, const fs::path& name) {
  for (const Binary& binary : kBinaries) {
    if (!binary.signature.empty() && head.starts_with(binary.signature)) return &binary;
  }
  for (const Binary& binary : kBinaries) {
    if (has_extension(name, binary.extensions)) return &binary;
  }
  return nullptr;
}

}  // namespace

Format detect_format(const File& file, const RowOptions& options, Reporter& reporter) {
  constexpr int64_t kHeadBytes = 4096;
  const fs::path &path = file.path(), name = inner_name(path);
  std::string head = file.read_at(0, std::min(file.size(), kHeadBytes));
  if (has_extension(path, ".bin")) {  // its first ids may look compressed
    const Binary& binary = *find_binary(head, name);
    if (binary.signature.empty()) return kTokens;
    if (binary.format == nullptr) refuse(path, binary.what, binary.way_out);
    return *binary.format;
  }
  ByteStream stream(path, kHeadBytes);
  head = stream.read();
  if (const Binary* binary = find_binary(head, name)) {
    if (binary->format == nullptr) refuse(path, binary->what, binary->way_out);
    if (stream.is_compressed()) refuse(path, fmt::format("compressed {}", binary->what), binary->way_out);
    return *binary->format;
  }
  const bool is_utf16 = head.starts_with("\xff\xfe");
  head = TextDecoder(options.encoding, path, kNameTheEncoding).decode(std::move(head), false);
  if (options.encoding.empty() && head.find('\0') != std::string::npos) {
    throw InputError(
        "{}: the file has a zero byte near its start, so it is binary, or text such as UTF-16 without a "
        "byte-order mark. {}",
        path.string(), kNameTheEncoding);
  }
  if (has_extension(name, ".csv .tsv")) return has_extension(name, ".csv") ? kCsv : kTsv;
  const std::string_view start = skip_space(head);
  if (has_extension(name, kJsonExtensions))
    return start.starts_with('[') || has_extension(name, ".json") ? kJson : kJsonl;
  if (starts_with_row(start, options)) {
    reporter.notice(fmt::format("{} starts with a JSON row, so it is read as JSON.", path.string()));
    return kJson;
  }
  if (has_extension(name, ".md") || !starts_with_table(start, options, is_utf16)) return kText;
  reporter.notice(fmt::format("{} starts with a header, so it is read as a table.", path.string()));
  return kCsv;
}

bool has_data_name(const fs::path& path) {
  const fs::path name = inner_name(path);
  if (is_among("readme license dataset_info dataset_infos dataset_dict", to_lower(name.stem().string())))
    return false;
  if (name == "config.json" || name == "dummy_data.zip") return false;  // as in `datasets`
  // `datasets` writes state.json beside its Arrow files.
  if (name == "state.json" && path_exists(path.parent_path() / "dataset_info.json")) return false;
  return has_extension(name, kTextExtensions) || has_extension(name, kJsonExtensions) ||
         has_extension(path, kCompressedExtensions) || find_binary("", name) != nullptr;
}

}  // namespace strata::data
