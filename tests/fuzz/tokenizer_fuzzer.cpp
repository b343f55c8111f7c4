// Any bytes are refused as a tokenizer.json with an InputError, or give ids within the vocabulary.

#include "data/tokenizer.h"
#include "tests/temporary_folder.h"

namespace strata {
namespace {

void fuzz(std::string_view contents) {
  constexpr std::string_view kText = "<s> It's  12 cafe\u0301s,\n\n大 😀 <left> <right> river</s>";
  const TemporaryFolder folder;
  try {
    const std::unique_ptr<Tokenizer> tokenizer = load_tokenizer(folder.write("tokenizer.json", contents));
    for (const int32_t id : tokenizer->encode(kText))
      STRATA_CHECK(id >= 0 && id < tokenizer->vocabulary_size());
    TextSpan spans[] = {{2, 9}, {12, kText.size()}};
    const std::vector<int32_t> ids = tokenizer->encode_spans(kText, spans);
    STRATA_CHECK(spans[0].begin <= spans[0].end && spans[1].begin <= spans[1].end &&
                 spans[1].end <= ids.size());
    tokenizer->decode(ids);
  } catch (const InputError&) {
    return;
  }
}

}  // namespace
}  // namespace strata

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  strata::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
