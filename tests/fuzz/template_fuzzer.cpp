// Any bytes are refused as a chat template with an InputError, or give UTF-8 and labels that line up with the
// ids.

#include "core/error.h"
#include "data/chat/chat_template.h"
#include "data/tokenizer/unicode.h"
#include "tests/namespaces.h"

namespace strata {
namespace {

void fuzz(std::string source) {
  static const std::unique_ptr<Tokenizer> tokenizer = make_bytes_tokenizer();
  static const Json row = Json::parse(
      R"({"messages": [{"role": "system", "content": " é "}, {"role": "user", "content": "大?"},
          {"role": "assistant", "content": "[a]b", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1.5}}}]},
          {"role": "tool", "content": "1"}, {"role": "assistant", "content": "😀"}], "tools": [{"function": {"name": "f"}}]})",
      "the row");
  const Conversation conversation{
      *row.find("messages")->array(), *row.find("tools"), {}, {false, false, true, false, true}};
  tokenizer->set_chat_template(std::move(source));
  try {
    const ChatTemplate chat(*tokenizer, {.date = std::chrono::year(2031) / 2 / 3});
    const std::string text = chat.render(conversation, false);
    STRATA_CHECK(valid_utf8_bytes(text) == text.size());
    const EncodedConversation encoded = chat.encode(conversation);
    STRATA_CHECK(tokenizer->decode(encoded.input_ids).starts_with(text) &&  // an end token may be added
                 encoded.labels.size() == encoded.input_ids.size());
  } catch (const InputError&) {
    return;
  }
}

}  // namespace
}  // namespace strata

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  strata::fuzz({data, data + size});
  return 0;
}
