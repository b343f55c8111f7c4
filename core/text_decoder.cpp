#include "core/text_decoder.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "core/error.h"
#include "core/text.h"

namespace strata {
namespace {

// UTF-32's little-endian mark starts with UTF-16's, so it comes first.
constexpr std::pair<std::string_view, const char*> kByteOrderMarks[] = {{"\xef\xbb\xbf", ""},
                                                                        {{"\xff\xfe\0\0", 4}, "UTF-32LE"},
                                                                        {{"\0\0\xfe\xff", 4}, "UTF-32BE"},
                                                                        {"\xff\xfe", "UTF-16LE"},
                                                                        {"\xfe\xff", "UTF-16BE"}};

iconv_t open_converter(const std::string& encoding) {
  iconv_t converter = ::iconv_open("UTF-8", encoding.c_str());
  return reinterpret_cast<intptr_t>(converter) == -1 ? nullptr : converter;
}

}  // namespace

bool TextDecoder::knows(const std::string& encoding) {
  if (encoding.empty() || encoding.find_first_of("/,") != std::string::npos) return false;
  iconv_t converter = open_converter(encoding);
  return converter != nullptr && ::iconv_close(converter) == 0;
}

TextDecoder::TextDecoder(std::string encoding, std::string source, std::string_view way_out)
    : encoding_(std::move(encoding)), source_(std::move(source)), way_out_(way_out) {}

TextDecoder::~TextDecoder() {
  if (converter_ != nullptr) ::iconv_close(converter_);
}

void TextDecoder::start(std::string& block) {
  for (const auto& [mark, encoding] : kByteOrderMarks) {
    if (!block.starts_with(mark)) continue;
    block.erase(0, mark.size());
    encoding_ = encoding;
    break;
  }
  if (encoding_.empty()) return;
  converter_ = open_converter(encoding_);
  if (converter_ == nullptr)
    throw InputError("{}: this machine's iconv does not know {}. {}", source_, quote(encoding_), way_out_);
}

std::string TextDecoder::decode(std::string block, bool is_last) {
  if (!std::exchange(has_started_, true)) start(block);
  if (converter_ == nullptr) return block;
  block.insert(0, unfinished_);
  std::string text;
  char* from = block.data();
  size_t left = block.size();
  // Without input, iconv gives up a letter that it held back in case an accent followed.
  const auto convert = [&](char** input) {
    std::array<char, 16384> buffer{};
    char* into = buffer.data();
    size_t room = buffer.size();
    const int problem =
        ::iconv(converter_, input, &left, &into, &room) == static_cast<size_t>(-1) ? errno : 0;
    text.append(buffer.data(), into);
    return problem;
  };
  int problem = E2BIG;
  while (problem == E2BIG) problem = convert(&from);
  line_ += std::ranges::count(text, '\n');
  if (problem != 0 && (problem != EINVAL || is_last)) {
    throw InputError("{}:{}: the byte 0x{:02X} is not valid {} here. {}", source_, line_,
                     static_cast<unsigned char>(*from), encoding_, way_out_);
  }
  unfinished_.assign(from, left);
  if (is_last) convert(nullptr);
  return text;
}

}  // namespace strata
