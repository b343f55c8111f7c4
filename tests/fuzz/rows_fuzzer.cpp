// Any bytes are refused as JSON, JSON Lines or CSV with an InputError, or give whole documents.

#include "data/readers/conversations.h"
#include "tests/temporary_folder.h"

namespace strata {
namespace {

void fuzz(std::string_view contents) {
  static const std::unique_ptr<Tokenizer> tokenizer = make_bytes_tokenizer();
  tokenizer->set_chat_template(
      "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_calls | default('') }};{% endfor %}");
  const RowOptions options;
  const LazyChatTemplate chat(*tokenizer, {});
  const TemporaryFolder folder;
  const std::filesystem::path path = folder.write("rows", contents);
  for (const auto open : {open_jsonl, open_json, open_csv}) {
    try {
      const std::unique_ptr<Reader> reader = open(path, {tokenizer.get(), 257, &options, &chat});
      while (const std::optional<Chunk> chunk = reader->next()) {
        TokenBatch batch;
        chunk->encode(batch);
        STRATA_CHECK(std::ssize(batch.ids) == (batch.ends.empty() ? 0 : batch.ends.back().ids));
      }
    } catch (const InputError&) {
      continue;
    }
  }
}

}  // namespace
}  // namespace strata

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  strata::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
