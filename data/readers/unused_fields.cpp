#include "data/readers/unused_fields.h"

#include <algorithm>
#include <unordered_map>

#include "core/json_fields.h"
#include "core/text.h"
#include "data/chat/content_parts.h"
#include "data/chat/training_marks.h"
#include "data/jinja/strings.h"
#include "data/text.h"

namespace strata::data {
namespace {

// What a field of some name usually holds.
enum class Holds : uint8_t {
  other,
  question,
  answer,
  context,
  system,
  tools,
  text,
  messages,
  verdict,
  speaker,
  choice
};

Holds usual_contents(const std::string& plain) {
  static const std::unordered_map<std::string_view, Holds> kinds = [] {
    const std::pair<Holds, std::vector<std::string_view>> lists[] = {
        {Holds::question,
         {"prompt", "instruction", "question", "query", "problem", "user", "human", "request"}},
        {Holds::answer,
         {"completion", "output", "response", "answer", "reply", "assistant", "solution", "target", "summary",
          "translation", "targettext", "outputtext"}},
        {Holds::context,
         {"input",     "inputtext", "context",    "passage",          "paragraph", "document",
          "article",   "content",   "body",       "background",       "history",   "chathistory",
          "choice",    "option",    "reasoning",  "reasoningcontent", "thinking",  "thought",
          "rationale", "cot",       "complexcot", "chainofthought",   "toolcall"}},
        {Holds::system, {"system", "systemprompt", "systemmessage", "systeminstruction"}},
        {Holds::tools, {"tool", "function"}},
        {Holds::text, {"text"}},
        {Holds::messages, {"message", "conversation"}},
        {Holds::verdict, {"label", "ktotag"}},
        {Holds::speaker, {"role", "speaker", "from"}},
        {Holds::choice, {"chosen", "rejected"}}};
    std::unordered_map<std::string_view, Holds> result;
    for (const auto& [kind, names] : lists) {
      for (const std::string_view name : names) result[name] = kind;
    }
    return result;
  }();
  auto found = kinds.find(plain);
  if (found == kinds.end() && plain.ends_with('s'))
    found = kinds.find(std::string_view(plain).substr(0, plain.size() - 1));
  return found == kinds.end() ? Holds::other : found->second;
}

bool names_media(std::string_view plain, const RowForm& form) {
  const MediaName name = media_name(plain);
  return name == MediaName::media || (name == MediaName::link && form.conversation);
}

void collect_texts(const Json& value, std::vector<std::string_view>& texts) {
  if (value.string() != nullptr && !jinja::strip(*value.string()).empty())
    texts.push_back(jinja::strip(*value.string()));
  for (size_t i = 0; value.array() != nullptr && i < value.array()->size(); ++i)
    collect_texts((*value.array())[i], texts);
  for (size_t i = 0; value.object() != nullptr && i < value.object()->size(); ++i) {
    const auto& [name, member] = (*value.object())[i];
    if (name != "role" && name != "from" && name != "type") collect_texts(member, texts);
  }
}

// Whether all the text of `part` stands somewhere in `whole`, as when a row keeps what it was made from.
bool is_within(const Json& part, const Json& whole) {
  constexpr size_t kMostSought = 64;
  std::vector<std::string_view> sought, texts;
  const Json number = part.integer() != nullptr || part.real() != nullptr ? Json(part.dump()) : Json();
  collect_texts(number.is_null() ? part : number, sought);
  collect_texts(whole, texts);
  sought.resize(std::min(sought.size(), kMostSought));
  return std::ranges::all_of(sought, [&](std::string_view one) {
    return one == "[]" || std::ranges::any_of(texts, [&](std::string_view text) {
             return find_words(text, one) != std::string::npos;
           });
  });
}

bool is_class_number(const Json& value) {
  return value.string() == nullptr ? value.array() == nullptr && value.object() == nullptr
                                   : value.string()->find_first_not_of("0123456789.-") == std::string::npos;
}

bool has_turn(const UnusedFields& row, std::string_view role, bool is_last) {
  try {
    const Json::Array messages = to_conversation(row.used, *row.form.conversation, row.options).messages;
    return std::any_of(is_last ? messages.end() - 1 : messages.begin(), messages.end(),
                       [&](const Json& message) { return text_at(message, "role") == role; });
  } catch (const InputError& problem) {
    row.line.refuse("{}", problem.what());
  }
}

bool is_lost(const UnusedFields& row, const std::string& key, const Json& value, Holds kind) {
  const RowForm& form = row.form;
  const auto is_named = [&](std::string_view own) {
    return row.options.columns.contains(own) && row.used.find(own) != nullptr;
  };
  // Its place is taken by a field that data.columns names.
  if (const std::string_view own = column_meant(key, row.options); !own.empty() && is_named(own))
    return false;
  if (!form.conversation) {
    if (is_named("text") || kind == Holds::messages || kind == Holds::tools) return false;
    if (plain_name(key) == "target" && is_class_number(value)) return false;
    // A text that holds its answer is the whole row written out only if it holds a question too.
    const bool has_question = std::ranges::any_of(row.fields, [](const auto& field) {
      const Holds other = usual_contents(plain_name(field.first));
      return other == Holds::question || other == Holds::context || other == Holds::messages;
    });
    return !is_within(value, kind == Holds::answer && !has_question ? Json() : row.used);
  }
  const bool is_listed = form.conversation == ConversationForm::messages;
  switch (kind) {
    case Holds::question:
      if (is_listed ? has_turn(row, "user", false) : is_named(form.marks[0])) return false;
      break;
    case Holds::answer:
      if (is_listed ? has_turn(row, "assistant", true) : is_named(form.marks[1])) return false;
      break;
    case Holds::text:  // often the whole row, written out
      if (is_listed || is_named(form.marks[0]) || is_within(*row.used.find(form.marks[1]), value))
        return false;
      break;
    case Holds::messages:
      if (is_listed || is_named(form.marks[0]) || is_named(form.marks[1])) return false;
      break;
    default:
      break;
  }
  return !is_within(value, row.used);
}

std::string way_to_use(const std::string& key, Holds kind, const RowForm& form) {
  const auto name_it = [&](std::string_view own) {
    return fmt::format("To use it, set data.columns: {{{}: {}}}", own, quote(key));
  };
  if (!form.conversation && kind == Holds::answer)
    return fmt::format("To use it, set data.columns: {{prompt: text, completion: {}}}", quote(key));
  if (!form.conversation) return "To use it, name a prompt and a completion in data.columns";
  if (kind == Holds::system) return name_it("system");
  if (kind == Holds::tools) return name_it("tools");
  if (form.conversation == ConversationForm::messages) return "To use it, move it into a message";
  if (kind == Holds::answer) return name_it(form.marks[1]);
  return name_it("input") + " if it belongs to the question, or move it into the answer";
}

void refuse_preference(const UnusedFields& row, const std::string& key, const Json& value, Holds kind) {
  if (kind == Holds::verdict && as_flag(value) == false &&
      (value.dump().size() > 3 || plain_name(key) == "ktotag"))  // a label of 0 may be a class
    row.line.refuse("\"{}\" is false, which marks an answer to avoid. Preference training is not supported.",
                    key);
  // As LLaMA-Factory writes a preference: the list is the question, and each of the two is one answer.
  if (key == "chosen" && row.form.conversation == ConversationForm::messages && value.array() == nullptr &&
      std::ranges::any_of(row.fields, [](const auto& field) { return field.first == "rejected"; }))
    row.line.refuse(
        "the row holds a preference, which is not supported. Move the chosen answer into the conversation.");
}

}  // namespace

bool is_named_like_content(std::string_view name) {
  const Holds kind = usual_contents(plain_name(name));
  return kind == Holds::question || kind == Holds::answer || kind == Holds::context;
}

bool UnusedFields::may_matter(std::string_view name, const RowForm& form) {
  const std::string plain = plain_name(name);
  return is_training_mark(plain) || names_media(plain, form) ||
         (form.name != "input_ids" && usual_contents(plain) != Holds::other);
}

std::string UnusedFields::mark_against_training() const {
  for (const auto& [key, value] : fields) {
    if (read_mark(key, value) == TrainingMark::not_trained) return key;
  }
  return {};
}

void UnusedFields::refuse_losses() const {
  for (const auto& [key, value] : fields) {
    const std::string plain = plain_name(key);
    const auto way_to_ignore = [&name = key] {
      return fmt::format("to do without it, set data.columns: {{ignore: [{}]}}.", quote(name));
    };
    // A row's number or word under a name such as "loss" or "training" is a score or a note.
    const bool is_note = value.array() == nullptr && value.object() == nullptr && !is_truth_value(value) &&
                         !is_weight_or_mask(plain);
    const bool masks_questions =
        value.string() != nullptr && is_same_name(*value.string(), "user");  // NeMo's
    if (read_mark(key, value) == TrainingMark::unclear && !is_note && !masks_questions) {
      line.refuse("the field {} is not supported with the value {}. {}; {}", quote(key), quote(value.dump()),
                  form.conversation ? "Give each answer a \"weight\" of 0 or 1"
                                    : "Give \"input_ids\" and \"labels\", with -100 for tokens without loss",
                  way_to_ignore());
    }
    if (names_media(plain, form) && holds_media(value))
      line.refuse("the row has {}, and Strata trains on text alone; {}", quote(key), way_to_ignore());
    const Holds kind = form.name == "input_ids" ? Holds::other : usual_contents(plain);
    if (kind == Holds::other) continue;
    if (kind == Holds::speaker) {
      const std::string who = value.string() != nullptr ? plain_name(*value.string()) : "";
      if (!form.conversation && (who == "assistant" || who == "gpt" || who == "bot" || who == "agent"))
        line.refuse(
            "{} shows that the row is one message. Gather each conversation into one row's \"messages\"; {}",
            quote(key), way_to_ignore());
    } else if (kind == Holds::verdict || kind == Holds::choice) {
      if (form.conversation) refuse_preference(*this, key, value, kind);
    } else if (is_lost(*this, key, value, kind)) {
      line.refuse("the field {} would be lost, as the row is read as {}. {}; {}", quote(key), form.name,
                  way_to_use(key, kind, form), way_to_ignore());
    }
  }
}

}  // namespace strata::data
