#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "data/tokenizer.h"

namespace strata::data {

namespace jinja {
class Template;
struct Rendering;
}  // namespace jinja

struct TurnFrame;

// The arguments of `apply_chat_template` in `transformers`.
struct Conversation {
  Json::Array messages;          // objects with "role", "content" and whatever else the template reads
  Json tools;                    // a list, or null
  Json::Object variables;        // for this conversation alone
  std::vector<bool> is_trained;  // for each message; only `encode` needs it
};

Json make_message(std::string_view role, std::string content);

// The local date.
std::chrono::year_month_day today();

struct ChatOptions {
  std::chrono::year_month_day date = today();  // what strftime_now gives
  Json::Object variables;                      // such as enable_thinking
};

struct EncodedConversation {
  std::vector<int32_t> input_ids;
  std::vector<int32_t> labels;
  std::set<std::string_view> remarks;  // see remarks.h
};

// The chat template among a tokenizer's files. Whatever goes wrong is an InputError. Every method is safe
// from several threads at once.
class ChatTemplate {
 public:
  static bool is_among_files_of(const Tokenizer& tokenizer);

  // Whether any rendering could depend on the date. It reads no syntax, so it refuses none.
  static bool uses_date(const Tokenizer& tokenizer);

  // Differs whenever some rendering would.
  static std::string fingerprint(const Tokenizer& tokenizer, const ChatOptions& options);

  // Keeps a reference to the tokenizer.
  explicit ChatTemplate(const Tokenizer& tokenizer, ChatOptions options = {});

  std::string render(const Conversation& conversation, bool add_generation_prompt) const;

  // The ids from which a model writes the next assistant turn.
  std::vector<int32_t> encode_prompt(const Conversation& conversation) const;

  // Labels cover what the model would have to write for each trained message: all that follows the
  // generation prompt, up to and with the end-of-turn token. That is added if the template leaves it out of
  // the last turn alone.
  EncodedConversation encode(const Conversation& conversation) const;

 private:
  jinja::Rendering run(const Conversation& conversation, bool add_generation_prompt) const;

  // What the message adds to the rendering of those before it; nothing if it changes that, or later ones
  // change it.
  std::vector<TextSpan> text_added_by(const Conversation& conversation, size_t index,
                                      const jinja::Rendering& whole) const;

  // The added token with which the template ends that message's calls while they have no results yet, or "".
  std::string end_of_calls(const Conversation& conversation, size_t index) const;

  TurnFrame measure_frame(const Conversation& like) const;
  TurnFrame measure_frame(const Conversation& like, Json answer) const;  // `answer` has any further fields

  const Tokenizer& tokenizer_;
  ChatOptions options_;  // with the special tokens among its variables
  std::shared_ptr<const jinja::Template> default_;
  std::shared_ptr<const jinja::Template> tool_use_;  // may be null
  std::shared_ptr<const TurnFrame> frame_;           // null if it could not be measured
};

}  // namespace strata::data
