#pragma once

#include <mutex>
#include <optional>

#include "data/chat/conversation_rows.h"
#include "data/chat/template_fit.h"
#include "data/readers/reader.h"

namespace strata::data {

// Parses the template when the first conversation needs it, so that it cannot stop a job that has none.
class LazyChatTemplate {
 public:
  LazyChatTemplate(const Tokenizer& tokenizer, ChatOptions options)
      : tokenizer_(tokenizer), options_(std::move(options)) {}

  const ChatTemplate& get() const {
    const std::lock_guard lock(mutex_);
    return parsed_ ? *parsed_ : parsed_.emplace(tokenizer_, options_);
  }

  const TemplateFit& fit() const {
    const ChatTemplate& chat = get();
    const std::lock_guard lock(mutex_);
    return fit_ ? *fit_ : fit_.emplace(chat, tokenizer_);
  }

 private:
  const Tokenizer& tokenizer_;
  ChatOptions options_;
  mutable std::mutex mutex_;
  mutable std::optional<ChatTemplate> parsed_;
  mutable std::optional<TemplateFit> fit_;
};

// `row` is as to_conversation takes it.
void append_conversation(Json row, ConversationForm form, const Encoding& encoding, const FileLine& line,
                         TokenBatch& batch);

}  // namespace strata::data
