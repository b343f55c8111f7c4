#include "data/readers/conversations.h"

#include "core/text.h"
#include "data/chat/remarks.h"
#include "data/dataset.h"
#include "data/jinja/strings.h"

namespace strata::data {
namespace {

void append(const EncodedConversation& encoded, const Encoding& encoding, TokenBatch& batch) {
  if (encoded.input_ids.empty()) throw InputError("the conversation gives no tokens. Remove the row.");
  encoding.check_vocabulary(encoded.input_ids);
  batch.ids.insert(batch.ids.end(), encoded.input_ids.begin(), encoded.input_ids.end());
  batch.labels.insert(batch.labels.end(), encoded.labels.begin(), encoded.labels.end());
  batch.end_document(DocumentKind::conversation);
}

// As one text would be encoded, with the loss on the completion and the end-of-sequence token.
EncodedConversation join(const std::string& prompt, const std::string& completion, const Encoding& encoding,
                         TokenBatch& batch) {
  const Tokenizer& tokenizer = *encoding.tokenizer;
  EncodedConversation result;
  std::vector<int32_t>& ids = result.input_ids;
  tokenizer.encode_part("", {.end = false}, ids);
  TextSpan trained{prompt.size(), prompt.size() + completion.size()};
  const std::vector<int32_t> joined = tokenizer.encode_spans(prompt + completion, {&trained, 1});
  if (!ids.empty() && !joined.empty() && joined.front() == ids.back())
    ids.pop_back();  // the prompt spells the start token itself
  const size_t untrained = ids.size() + trained.begin;
  ids.insert(ids.end(), joined.begin(), joined.end());
  tokenizer.encode_part("", {.start = false}, ids);
  if (encoding.end_once(ids, untrained)) batch.mark_revised("end token");
  result.labels = ids;
  std::fill_n(result.labels.begin(), untrained, kIgnoredLabel);
  if (jinja::strip(prompt).empty() || jinja::strip(completion).empty()) result.remarks.insert(kEmptyTurn);
  return result;
}

EncodedConversation encode_without_template(const Json& row, ConversationForm form, const Encoding& encoding,
                                            TokenBatch& batch) {
  if (form != ConversationForm::completion || row.object()->size() != 2 ||
      has_message_lists(row, *encoding.rows)) {
    throw NeedsChatTemplate(
        "a conversation needs a chat template, and the job has none. Use an instruct model, or name a "
        "Jinja file in data.chat_template, such as Strata's configs/chat/plain.jinja.");
  }
  return join(as_text(*row.find("prompt"), "prompt"), as_text(*row.find("completion"), "completion"),
              encoding, batch);
}

// Many templates write a call alike from a string and from an object, and then the tokens are as they were.
void fit_to_template(Conversation& conversation, const LazyChatTemplate& chat, TokenBatch& batch) {
  const Conversation original = conversation;
  if (!chat.fit().adjust(conversation) || !batch.tally.revised.empty()) return;
  try {
    if (chat.get().render(original, false) == chat.get().render(conversation, false)) return;
  } catch (const InputError&) {
    return;  // it gave no tokens at all
  }
  batch.mark_revised("conversation");
}

}  // namespace

void append_conversation(Json row, ConversationForm form, const Encoding& encoding, const FileLine& line,
                         TokenBatch& batch) {
  constexpr int64_t kMostHeldIds = int64_t{1} << 19;
  encoding.text_tokenizer(line);
  int64_t row_ids = 0;
  std::set<std::string_view> made;  // a row may give several documents, and counts once
  const auto add = [&](const EncodedConversation& encoded) {
    if (std::ssize(batch.ids) > kMostHeldIds && batch.hand_over) batch.hand_over(batch);
    append(encoded, encoding, batch);
    for (const std::string_view remark : encoded.remarks) {
      if (made.insert(remark).second) batch.remark(remark);
    }
    row_ids += std::ssize(encoded.input_ids);
    if (row_ids > Reader::kMaxChunkBytes) {
      throw InputError("the row gives more than {} tokens, which is the limit.{}",
                       format_count(Reader::kMaxChunkBytes),
                       encoding.rows->turns == AssistantTurns::separate
                           ? " With data.assistant_turns: separate, each answer repeats all before it; split "
                             "the row, or use all."
                           : "");
    }
  };
  try {
    bool is_revised = form == ConversationForm::completion && join_input(row, *encoding.rows);
    if (encoding.chat == nullptr) {
      add(encode_without_template(row, form, encoding, batch));
    } else {
      Conversation conversation = to_conversation(row, form, *encoding.rows, &is_revised);
      fit_to_template(conversation, *encoding.chat, batch);
      for_each_sample(std::move(conversation), encoding.rows->turns, [&](const Conversation& sample) {
        const EncodedConversation encoded = encoding.chat->get().encode(sample);
        if (!encoded.remarks.empty() || encoding.chat->fit().may_lose(sample))
          encoding.chat->fit().refuse_losses(sample);
        add(encoded);
      });
    }
    if (is_revised || (encoding.chat != nullptr && encoding.tokenizer->finds_split_end()))
      batch.mark_revised("conversation");
  } catch (const NeedsChatTemplate& problem) {
    line.refuse<NeedsChatTemplate>("{}", problem.what());
  } catch (const InputError& problem) {
    line.refuse("{}", problem.what());
  }
}

}  // namespace strata::data
