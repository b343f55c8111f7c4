#include "data/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "core/error.h"
#include "data/tokenizer/unicode_tables.h"

namespace strata::data {
namespace {

// The first offset from `offset` on that does not hold an ASCII character.
size_t skip_ascii(std::string_view text, size_t offset) {
  for (uint64_t block = 0; offset + sizeof block <= text.size(); offset += sizeof block) {
    std::memcpy(&block, text.data() + offset, sizeof block);
    if ((block & 0x8080808080808080) != 0) break;
  }
  while (offset < text.size() && (text[offset] & 0x80) == 0) ++offset;
  return offset;
}

const CodeRange* find_range(std::span<const CodeRange> table, char32_t code) {
  if (code < table.front().first) return nullptr;
  const auto range =
      std::partition_point(table.begin(), table.end(), [&](const CodeRange& row) { return row.last < code; });
  return range != table.end() && range->first <= code ? &*range : nullptr;
}

bool has_category(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return first <= category && category <= last;
}

// Whether NFC leaves the character alone whatever is around it.
bool is_inert(char32_t code) {
  constexpr char32_t kHangulTrailBase = 0x11a7;  // a vowel, which utf8proc 2.8 would drop after a syllable
  const bool is_ideograph = 0x4e00 <= code && code <= 0x9fff;
  return is_ideograph || code == kHangulTrailBase || find_range(kUnknownToNfc, code) != nullptr;
}

// utf8proc_NFC would do, but it takes quadratic time to order a long run of marks.
void append_nfc(std::string_view text, std::vector<int32_t>& codes, std::string& result) {
  codes.clear();
  for (size_t offset = 0; offset < text.size();) {
    const Character character = character_at(text, offset);
    offset += character.bytes;
    std::array<int32_t, 8> parts{};
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(character.code), parts.data(),
                                               parts.size(), UTF8PROC_DECOMPOSE, nullptr);
    STRATA_CHECK(count > 0 && count <= std::ssize(parts));
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  const auto order = [](int32_t code) { return utf8proc_get_property(code)->combining_class; };
  for (auto first = codes.begin(); first != codes.end();) {
    const auto last = std::find_if(first, codes.end(), [&](int32_t code) { return order(code) == 0; });
    if (last - first > 1)
      std::stable_sort(first, last, [&](int32_t a, int32_t b) { return order(a) < order(b); });
    first = last == codes.end() ? last : last + 1;
  }
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes),
                                        static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
  for (const int32_t code : codes) append_utf8(code, result);
}

}  // namespace

void append_utf8(char32_t code, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto count = utf8proc_encode_char(static_cast<int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), count);
}

size_t valid_utf8_bytes(std::string_view text) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  size_t offset = 0;
  while ((offset = skip_ascii(text, offset)) < text.size()) {
    int32_t code = 0;
    const auto count = utf8proc_iterate(bytes + offset, static_cast<ssize_t>(text.size() - offset), &code);
    if (count < 0) break;
    offset += count;
  }
  return offset;
}

std::string_view whole_characters(std::string_view text) {
  for (int i = 0; i < 3 && !text.empty() && is_continuation_byte(text.front()); ++i) text.remove_prefix(1);
  for (int i = 0; i < 3 && !text.empty() && is_continuation_byte(text.back()); ++i) text.remove_suffix(1);
  if (!text.empty() && (text.back() & 0x80) != 0) text.remove_suffix(1);
  return text;
}

bool is_white_space(char32_t code) {
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         has_category(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_letter_or_number(char32_t code) {
  return has_category(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO) ||
         has_category(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool is_punctuation(char32_t code) {
  return has_category(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
}

bool is_word_character(char32_t code) {
  // Joiners, and the letters in circles and squares.
  constexpr CodeRange kOthers[] = {
      {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}};
  if (const CodeRange* range = find_range(kNewerThanPcre, code)) code = range->stand_in;
  return has_category(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         has_category(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PC) ||
         find_range(kOthers, code) != nullptr;
}

std::string_view with_old_characters(std::string_view text, std::string& copy) {
  copy.clear();
  for (size_t offset = 0; (offset = skip_ascii(text, offset)) < text.size();) {
    const Character character = character_at(text, offset);
    if (const CodeRange* range = find_range(kNewerThanPcre, character.code)) {
      copy.append(text, copy.size(), offset - copy.size());
      append_utf8(range->stand_in, copy);
    }
    offset += character.bytes;
  }
  return copy.empty() ? text : copy.append(text, copy.size());
}

std::string to_nfc(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  std::vector<int32_t> codes;
  size_t copied = 0;
  for (size_t offset = 0; (offset = skip_ascii(text, offset)) < text.size();) {
    // A run of other characters, with the ASCII one before it, to which a mark may attach.
    const size_t first = offset > copied && (text[offset - 1] & 0x80) == 0 ? offset - 1 : offset;
    size_t last = offset;
    while (offset < text.size() && (text[offset] & 0x80) != 0) {
      const Character character = character_at(text, offset);
      offset += character.bytes;
      if (is_inert(character.code)) break;
      last = offset;
    }
    if (last == first) continue;
    result.append(text, copied, first - copied);
    append_nfc(text.substr(first, last - first), codes, result);
    copied = last;
  }
  result.append(text, copied);
  return result;
}

}  // namespace strata::data
