#include "data/tokenizer/bpe.h"

#include <bit>
#include <charconv>
#include <limits>

#include "core/error.h"
#include "core/random.h"

namespace strata::data {
namespace {

constexpr size_t kSeamBits = size_t{1} << 20;

uint64_t hash_pair(uint32_t left, uint32_t right) {
  return mix_bits(uint64_t{left} << 32 | right);
}

// The byte that a token such as <0x0A> stands for, or -1.
int fallback_byte(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || spelling[5] != '>') return -1;
  uint8_t byte = 0;
  return std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == &spelling[5] ? byte : -1;
}

void refuse_other_models(const Section& model, bool is_byte_level) {
  if (!model["dropout"].is_null()) model["dropout"].refuse_unsupported("BPE without dropout");
  for (const std::string_view key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[key].is_null() && !model[key].text().empty())
      model[key].refuse_unsupported("BPE without affixes");
  }
  if (is_byte_level && model["byte_fallback"].flag(false)) {
    model["byte_fallback"].refuse_unsupported("it only without ByteLevel");
  }
}

}  // namespace

Bpe::Bpe(const Section& model, Vocabulary vocabulary, const std::vector<Merge>& merges, bool is_byte_level)
    : vocabulary_(std::move(vocabulary)),
      is_byte_level_(is_byte_level),
      ignores_merges_(model["ignore_merges"].flag(false)),
      fuses_unknown_(model["fuse_unk"].flag(false)),
      merges_(std::bit_ceil(2 * merges.size() + 2)) {
  refuse_other_models(model, is_byte_level);
  for (char32_t code = 0; code < letter_ids_.size(); ++code) {
    std::string letter;
    append_utf8(code, letter);
    letter_ids_[code] = vocabulary_.find(letter);
  }
  const bool falls_back = model["byte_fallback"].flag(false);
  bool covers_every_byte = true;
  for (int byte = 0; byte < 256; ++byte) {
    fallback_ids_[byte] = falls_back ? vocabulary_.find(fmt::format("<0x{:02X}>", byte)) : kNone;
    // Gemma 2 has the tab itself in place of <0x09>.
    const bool is_letter =
        (is_byte_level || byte < 0x80) && letter_ids_[is_byte_level ? kLetterOfByte[byte] : byte] != kNone;
    if (!is_letter && fallback_ids_[byte] == kNone) covers_every_byte = false;
  }
  if (const Section unknown = model["unk_token"]; !unknown.is_null() && !covers_every_byte) {
    unknown_id_ = vocabulary_.find(unknown.text());
    if (unknown_id_ == kNone) unknown.refuse("is not in model.vocab");
  }
  int32_t rank = 0;
  for (const Merge& merge : merges) {
    merges_[slot_of(merge.left, merge.right)] = {merge.left, merge.right, rank++, merge.result};
  }
  // A letter that is dropped or unknown changes its neighbours' neighbours.
  if (covers_every_byte && !ignores_merges_) find_seams(merges);
}

void Bpe::find_seams(const std::vector<Merge>& merges) {
  seams_.resize(kSeamBits);
  for (const Merge& merge : merges) {
    const std::string_view left = vocabulary_.spelling(merge.left), right = vocabulary_.spelling(merge.right);
    if (!is_byte_level_ && (fallback_byte(left) >= 0 || fallback_byte(right) >= 0)) return seams_.clear();
    seams_[hash_pair(character_before(left, left.size()).code, character_at(right, 0).code) % kSeamBits] =
        true;
  }
}

Character Bpe::letter_at(std::string_view word, size_t offset) const {
  if (is_byte_level_) return {kLetterOfByte[static_cast<unsigned char>(word[offset])], 1};
  return character_at(word, offset);
}

size_t Bpe::slot_of(int32_t left, int32_t right) const {
  const size_t mask = merges_.size() - 1;
  size_t slot = hash_pair(left, right) & mask;
  while (merges_[slot].left != kNone && (merges_[slot].left != left || merges_[slot].right != right)) {
    slot = (slot + 1) & mask;
  }
  return slot;
}

size_t Bpe::independent_prefix(std::string_view word) const {
  if (seams_.empty()) return word.size();
  Character previous = letter_at(word, 0);
  size_t offset = previous.bytes;
  while (offset < word.size()) {
    const Character letter = letter_at(word, offset);
    if (!seams_[hash_pair(previous.code, letter.code) % kSeamBits]) break;
    offset += letter.bytes;
    previous = letter;
  }
  return offset;
}

void Bpe::encode(std::string_view word, Workspace& workspace, std::vector<int32_t>& ids) const {
  WordCache::Slot& slot = workspace.cache_.slot_of(word);
  if (slot.holds(word)) {
    for (const int32_t id : slot.ids()) ids.push_back(id);
    return;
  }
  const size_t first = ids.size();
  if (const int32_t whole = ignores_merges_ ? find_whole(word, workspace) : kNone; whole != kNone) {
    ids.push_back(whole);
  } else {
    make_symbols(word, workspace);
    merge_symbols(workspace);
    for (const Workspace::Symbol& symbol : workspace.symbols_) {
      if (symbol.id != kNone) ids.push_back(symbol.id);
    }
  }
  slot.store(word, std::span(ids).subspan(first));
}

int32_t Bpe::find_whole(std::string_view word, Workspace& workspace) const {
  if (!is_byte_level_) return vocabulary_.find(word);
  workspace.spelling_.clear();
  for (const char byte : word)
    append_utf8(kLetterOfByte[static_cast<unsigned char>(byte)], workspace.spelling_);
  return vocabulary_.find(workspace.spelling_);
}

void Bpe::make_symbols(std::string_view word, Workspace& workspace) const {
  STRATA_CHECK(word.size() < std::numeric_limits<int32_t>::max());
  auto& symbols = workspace.symbols_;
  symbols.clear();
  const auto add = [&](int32_t id) {
    const auto index = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, index - 1, index + 1});
  };
  const auto fallback_id = [&](char byte) { return fallback_ids_[static_cast<unsigned char>(byte)]; };
  bool owes_unknown = false;  // held back so that a run of unknown letters can fuse
  for (size_t offset = 0; offset < word.size();) {
    const Character letter = letter_at(word, offset);
    const std::string_view bytes = word.substr(offset, letter.bytes);
    offset += letter.bytes;
    const int32_t id = letter.code < letter_ids_.size() ? letter_ids_[letter.code] : vocabulary_.find(bytes);
    if (id != kNone) {
      if (std::exchange(owes_unknown, false)) add(unknown_id_);
      add(id);
    } else if (std::ranges::all_of(bytes, [&](char byte) { return fallback_id(byte) != kNone; })) {
      for (const char byte : bytes) add(fallback_id(byte));
    } else if (unknown_id_ != kNone && std::exchange(owes_unknown, true) && !fuses_unknown_) {
      add(unknown_id_);
    }
  }
  if (owes_unknown) add(unknown_id_);
}

void Bpe::merge_symbols(Workspace& workspace) const {
  auto& symbols = workspace.symbols_;
  auto& heap = workspace.heap_;
  const auto count = static_cast<int32_t>(symbols.size());
  const auto later = [](const auto& a, const auto& b) { return a.order > b.order; };
  const auto merge_at = [&](int32_t left) {
    if (left < 0 || symbols[left].id == kNone || symbols[left].next == count) return RankedMerge{};
    return merges_[slot_of(symbols[left].id, symbols[symbols[left].next].id)];
  };
  const auto consider = [&](int32_t left) {
    const RankedMerge merge = merge_at(left);
    if (merge.result == kNone) return;
    heap.push_back({static_cast<uint64_t>(merge.rank) << 32 | left, merge.result});
    std::push_heap(heap.begin(), heap.end(), later);
  };
  heap.clear();
  for (int32_t left = 0; left < count; ++left) consider(left);
  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), later);
    const Workspace::Candidate candidate = heap.back();
    heap.pop_back();
    const auto left = static_cast<int32_t>(candidate.order & 0xffffffff);
    if (merge_at(left).result != candidate.result) continue;  // one of the two has merged since
    Workspace::Symbol& right = symbols[symbols[left].next];
    right.id = kNone;
    symbols[left].id = candidate.result;
    symbols[left].next = right.next;
    if (right.next < count) symbols[right.next].previous = left;
    consider(symbols[left].previous);
    consider(left);
  }
}

void Bpe::append_text(int32_t id, std::string& text) const {
  const std::string_view spelling = vocabulary_.spelling(id);
  if (const int byte = fallback_byte(spelling); byte >= 0 && fallback_ids_[byte] == id) {
    text += static_cast<char>(byte);
    return;
  }
  for (size_t offset = 0; offset < spelling.size();) {
    const Character letter = character_at(spelling, offset);
    if (is_byte_level_ && letter.code < kByteOfLetter.size() && kByteOfLetter[letter.code] >= 0) {
      text += static_cast<char>(kByteOfLetter[letter.code]);
    } else {
      text += spelling.substr(offset, letter.bytes);
    }
    offset += letter.bytes;
  }
}

}  // namespace strata::data
