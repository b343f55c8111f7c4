#include "data/token_file.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "core/file.h"
#include "data/tokenizer/unicode.h"

namespace strata::data {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kIndexHeaderBytes = 34;
constexpr int64_t kLlmcHeaderBytes = 1024;
constexpr int64_t kBlock = 4096;

template <typename T>
T load(std::string_view bytes, size_t offset) {
  T value{};
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

std::string read_head(const HeldFile& file) {
  std::string head(std::min(file.size(), kBlock), '\0');
  file.read_at(0, head.data(), std::ssize(head));
  return head;
}

// Entries of an array that starts at `offset`, in rising order, a block at a time.
template <typename T>
class Entries {
 public:
  Entries(const HeldFile& file, int64_t offset, int64_t count)
      : file_(file), offset_(offset), count_(count) {}

  T operator[](int64_t index) {
    if (index < first_ || index >= end_) {
      first_ = index;
      end_ = std::min(count_, index + std::ssize(block_));
      file_.read_at(offset_ + index * int64_t{sizeof(T)}, block_.data(),
                    (end_ - first_) * int64_t{sizeof(T)});
    }
    return block_[index - first_];
  }

 private:
  const HeldFile& file_;
  int64_t offset_;
  int64_t count_;
  std::array<T, 512> block_{};
  int64_t first_ = 0;
  int64_t end_ = 0;
};

// By Megatron's codes, or by DeepSpeed's, in which 6, 7 and 8 are the unsigned types of 2, 4 and 8 bytes.
bool is_width_of(int type, int64_t width) {
  constexpr int64_t kWidths[] = {0, 1, 1, 2, 4, 8, 2, 4, 2};
  return type >= 1 && type <= 8 && (width == kWidths[type] || (type == 8 && width == 8));
}

template <typename... Args>
[[noreturn]] void refuse_index(const HeldFile& index, fmt::format_string<Args...> cause, Args&&... args) {
  throw InputError("{}: {}. Copy the .bin and .idx files again, or make them again.", index.path().string(),
                   fmt::format(cause, std::forward<Args>(args)...));
}

}  // namespace

TokenFile::TokenFile(const std::filesystem::path& path, int bare_width, int64_t vocabulary_size)
    : tokens_file_(path), vocabulary_size_(vocabulary_size) {
  const int64_t bytes = tokens_file_.size();
  const std::filesystem::path index = std::filesystem::path(path).replace_extension(".idx");
  if (path_exists(index)) {
    index_file_.emplace(index);
    read_index_header();
    return;
  }
  const std::string head = read_head(tokens_file_);
  const int32_t magic = head.size() >= 12 ? load<int32_t>(head, 0) : 0;
  if (magic == 20240520 || magic == 20240801) {
    header_bytes_ = kLlmcHeaderBytes;
    survey_.width = magic == 20240520 ? 2 : 4;
    survey_.tokens = load<uint32_t>(head, 8);
    if (const auto version = load<int32_t>(head, 4); version != (survey_.width == 2 ? 1 : 7))
      throw InputError("{}: version {} of llm.c's format is not supported.", path.string(), version);
  } else {
    if (bare_width == 0) check_bare(head);
    survey_.width = bare_width == 0 ? 2 : bare_width;
    survey_.tokens = (bytes + survey_.width - 1) / survey_.width;
  }
  if (bytes != header_bytes_ + survey_.tokens * survey_.width) {
    throw InputError("{}: the file has {} bytes, but {} ids of {} bytes make {}. It may have been cut off.",
                     path.string(), bytes, survey_.tokens, survey_.width,
                     header_bytes_ + survey_.tokens * survey_.width);
  }
  survey_.empty_documents = survey_.tokens == 0 ? 1 : 0;
  survey_.documents_without_targets = survey_.tokens <= 1 ? 1 : 0;
  survey_.longest = survey_.tokens;
}

void TokenFile::check_bare(std::string_view head) const {
  bool is_wide = head.size() >= 16;  // the high halves of 32-bit ids are tiny
  for (size_t at = 2; at + 2 <= head.size(); at += 4) is_wide = is_wide && load<uint16_t>(head, at) < 4;
  const auto is_control = [](unsigned char byte) {
    return byte < ' ' && byte != '\n' && byte != '\r' && byte != '\t';
  };
  const std::string_view text = whole_characters(head);
  const bool is_text =
      head.size() >= 16 && std::ranges::none_of(head, is_control) && valid_utf8_bytes(text) == text.size();
  if (!is_wide && !is_text && vocabulary_size_ <= 65536) return;
  throw InputError(
      "{}: the file has no header and no .idx file, so the size of its ids is not known, and {}. If it is "
      "Megatron's, put its .idx beside it. Otherwise set data.token_bytes to 2 or 4.",
      path().string(),
      is_wide   ? "they seem to have 4 bytes"
      : is_text ? "it seems to be text"
                : "2 bytes cannot hold all of this model's");
}

void TokenFile::read_index_header() {
  const HeldFile& index = *index_file_;
  const std::string head = read_head(index);
  if (head.starts_with("TNTIDX"))
    refuse_index(index, "the old TNTIDX format is not supported, only the mmap one");
  if (std::ssize(head) < kIndexHeaderBytes || !head.starts_with("MMIDIDX\0\0"sv))
    refuse_index(index, "this is not a Megatron index");
  if (const auto version = load<uint64_t>(head, 9); version != 1)
    refuse_index(index, "version {} of the index is not supported", version);
  const auto sequences = load<uint64_t>(head, 18), bounds = load<uint64_t>(head, 26);
  const auto bytes = static_cast<uint64_t>(index.size());
  if (sequences > bytes || bounds > bytes || bounds == 0 ||
      bytes != kIndexHeaderBytes + 12 * sequences + 8 * bounds) {
    refuse_index(index,
                 "its {} bytes do not suit the {} sequences and {} document bounds that it announces, "
                 "so it is cut off, damaged or multimodal",
                 bytes, sequences, bounds);
  }
  sequences_ = static_cast<int64_t>(sequences);
  documents_ = static_cast<int64_t>(bounds) - 1;
  type_ = load<uint8_t>(head, 17);
}

void TokenFile::take_survey() {
  if (!index_file_) return;
  survey_ = {};
  check_sequences();
  check_documents();
}

void TokenFile::set_survey(const Survey& survey) {
  survey_ = survey;
  if (type_ == 2 || type_ == 3)
    vocabulary_size_ = std::min(vocabulary_size_, int64_t{1} << (8 * survey.width - 1));  // signed
}

void TokenFile::check_sequences() {
  const int64_t bin_bytes = tokens_file_.size();
  const HeldFile& index = *index_file_;
  Entries<int32_t> lengths(index, kIndexHeaderBytes, sequences_);
  for (int64_t i = 0; i < sequences_; ++i) {
    if (lengths[i] < 0) refuse_index(index, "sequence {} has the length {}", i, lengths[i]);
    survey_.tokens += lengths[i];
    if (survey_.tokens > bin_bytes) break;
  }
  if (survey_.tokens == 0 || bin_bytes % survey_.tokens != 0 ||
      !is_width_of(type_, bin_bytes / survey_.tokens)) {
    refuse_index(index, "its {} or more tokens of type {} do not suit the {} bytes of {}", survey_.tokens,
                 type_, bin_bytes, path().filename().string());
  }
  set_survey({.width = bin_bytes / survey_.tokens, .tokens = survey_.tokens});
  Entries<int64_t> offsets(index, kIndexHeaderBytes + 4 * sequences_, sequences_);
  for (int64_t i = 0, expected = 0; i < sequences_; expected += int64_t{lengths[i++]} * survey_.width) {
    if (offsets[i] != expected)
      refuse_index(index, "sequence {} starts at byte {}, and should at {}", i, offsets[i], expected);
  }
}

void TokenFile::check_documents() {
  const HeldFile& index = *index_file_;
  Entries<int32_t> lengths(index, kIndexHeaderBytes, sequences_);
  Entries<int64_t> bounds(index, kIndexHeaderBytes + 12 * sequences_, documents_ + 1);
  if (bounds[documents_] != sequences_ || bounds[0] != 0)
    refuse_index(index, "its documents do not run from sequence 0 to {}", sequences_);
  for (int64_t document = 0, sequence = 0; document < documents_; ++document) {
    const int64_t end = bounds[document + 1];
    if (end < sequence || end > sequences_)
      refuse_index(index, "document {} ends at sequence {}", document, end);
    int64_t length = 0;
    while (sequence < end) length += lengths[sequence++];
    survey_.empty_documents += length == 0 ? 1 : 0;
    survey_.documents_without_targets += length <= 1 ? 1 : 0;
    survey_.longest = std::max(survey_.longest, length);
  }
}

void TokenFile::copy_into(const std::filesystem::path& folder) {
  tokens_file_.copy_into(folder);
  if (index_file_) index_file_->copy_into(folder);
}

void TokenFile::close() {
  tokens_file_.close();
  if (index_file_) index_file_->close();
}

void TokenFile::read_starts(int64_t first, std::span<int64_t> into) const {
  if (!index_file_) {
    for (int64_t& start : into) start = first++ == 0 ? 0 : survey_.tokens;
    return;
  }
  const HeldFile& index = *index_file_;
  Entries<int64_t> offsets(index, kIndexHeaderBytes + 4 * sequences_, sequences_);
  Entries<int64_t> bounds(index, kIndexHeaderBytes + 12 * sequences_, documents_ + 1);
  for (int64_t& start : into) {
    const int64_t sequence = bounds[first++];
    start = sequence >= 0 && sequence < sequences_ ? offsets[sequence] / survey_.width : survey_.tokens;
  }
}

void TokenFile::read_ids(int64_t first, std::span<int32_t> into) const {
  std::array<char, 8 * kBlock + 8> bytes{};
  const uint64_t mask = ~uint64_t{0} >> (64 - 8 * survey_.width);
  for (int64_t done = 0; done < std::ssize(into); done += kBlock) {
    const int64_t count = std::min(kBlock, std::ssize(into) - done);
    tokens_file_.read_at(header_bytes_ + (first + done) * survey_.width, bytes.data(), count * survey_.width);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t id = load<uint64_t>({bytes.data(), bytes.size()}, i * survey_.width) & mask;
      if (id >= static_cast<uint64_t>(vocabulary_size_)) {
        throw InputError(
            "{}: token {} has the id {}, outside the model's vocabulary of {}. Its ids were read as {} bytes "
            "each. Use the tokenizer that made the file.",
            path().string(), first + done + i + 1, id, vocabulary_size_, survey_.width);
      }
      into[done + i] = static_cast<int32_t>(id);
    }
  }
}

}  // namespace strata::data
