#include "data/readers/reader.h"

#include <algorithm>

#include "core/text.h"

namespace strata::data {
namespace {

std::vector<int32_t> start_tokens(const Tokenizer& tokenizer) {
  std::vector<int32_t> ids;
  tokenizer.encode_part("", {.end = false}, ids);
  return ids;
}

}  // namespace

const Tokenizer& Encoding::text_tokenizer(const FileLine& line) const {
  if (tokenizer == nullptr) {
    line.refuse(
        "text needs a tokenizer, and the model has none. Set model.tokenizer, for example to `bytes`. "
        "If the model has only a tekken.json or a tokenizer.model, naming its folder there says how to "
        "convert that.");
  }
  if (!tokenizer->end_of_sequence()) {
    line.refuse(
        "text is followed by an end-of-sequence token, and the tokenizer names none. Set \"eos_token\" in a "
        "tokenizer_config.json beside its tokenizer.json.");
  }
  return *tokenizer;
}

void Encoding::check_vocabulary(std::span<const int32_t> ids) const {
  const auto outside = std::ranges::find_if(ids, [&](int32_t id) { return id >= vocabulary_size; });
  if (outside == ids.end()) return;
  throw InputError(
      "the text from here on has the token {}, whose id {} is outside the model's vocabulary of {}. Use the "
      "model's own tokenizer, or a vocab_size of at least {}.",
      quote(tokenizer->decode({&*outside, 1})), *outside, vocabulary_size, tokenizer->vocabulary_size());
}

bool Encoding::end_once(std::vector<int32_t>& ids, size_t first) const {
  const int32_t end_id = *tokenizer->end_of_sequence();
  size_t kept = ids.size();
  for (size_t at = ids.size(); at > first; --at) {  // white space may follow the token, as in a file
    const int32_t& id = ids[at - 1];
    if (id == end_id) {
      kept = at - 1;
    } else if (tokenizer->decode({&id, 1}).find_first_not_of(" \t\r\n") != std::string::npos) {
      break;
    }
  }
  const bool had_one = kept < ids.size();
  ids.resize(kept);
  ids.push_back(end_id);
  return had_one;
}

void Encoding::append_text(std::string_view text, DocumentEnds ends, const FileLine& line,
                           TokenBatch& batch) const {
  const Tokenizer& encoder = text_tokenizer(line);
  const size_t first = batch.ids.size();
  try {
    encoder.encode_part(text, ends, batch.ids);
    if (ends.start && batch.ids.size() > first + 1 && batch.ids[first] == batch.ids[first + 1] &&
        start_tokens(encoder) == std::vector{batch.ids[first]}) {
      batch.ids.erase(batch.ids.begin() + static_cast<int64_t>(first));
      batch.mark_revised("start token");
    }
    // A start token may have the end token's id.
    const size_t text_start =
        first + (ends.start && batch.ids.size() > first && batch.ids[first] == encoder.end_of_sequence()
                     ? start_tokens(encoder).size()
                     : 0);
    if (ends.end && end_once(batch.ids, text_start)) batch.mark_revised("end token");
    check_vocabulary(std::span(batch.ids).subspan(first));
  } catch (const InputError& problem) {
    line.refuse("{}", problem.what());
  }
  if (ends.end) batch.end_document(DocumentKind::text);
}

}  // namespace strata::data
