#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace strata::data {

inline constexpr int32_t kIgnoredLabel = -100;

// Decides how a document is packed. The numbers are stored in files.
enum class DocumentKind : int32_t {
  text = 0,          // cut anywhere
  row = 1,           // cut only if it is longer than a sequence
  conversation = 2,  // never cut in two: a long one loses its end
};

// What the readers noticed. Each map counts rows, and keeps only its first names.
struct RowTally {
  using Counts = std::map<std::string, int64_t>;
  static constexpr size_t kMostNames = 32;

  static void count(Counts& counts, const std::string& name, int64_t rows = 1) {
    if (counts.size() < kMostNames || counts.contains(name)) counts[name] += rows;
  }

  Counts forms;           // by the form's name
  Counts unused;          // by a field that the row's form does not read
  Counts renamed;         // by a field that data.columns names
  Counts remarks;         // by what is probably a mistake, as a clause of a notice
  Counts first_remarked;  // by the same: not a count, but the number of the first such document
  Counts left_out;        // by the reason, as the rest of a notice that starts with the count

  // By what cache format 3 read in another way. A checkpoint knows its data by a fingerprint, which has to
  // change where the tokens have, and only there.
  Counts revised;
};

inline constexpr RowTally::Counts RowTally::*kTallies[] = {
    &RowTally::forms,          &RowTally::unused,   &RowTally::renamed, &RowTally::remarks,
    &RowTally::first_remarked, &RowTally::left_out, &RowTally::revised};

// Tokenized documents on their way to the cache. Only a document without labels may run on from one batch
// into the next: its ids then follow the last end.
struct TokenBatch {
  struct End {
    int64_t ids;     // the size of `ids` after this document
    int64_t labels;  // and of `labels`, which grows only for a document that has its own
    DocumentKind kind;
  };

  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  std::vector<End> ends;
  RowTally tally;

  // If set, takes what the batch holds so far and empties it. For a row that gives far more than it holds.
  std::function<void(TokenBatch&)> hand_over;

  void mark_revised(const char* what) { RowTally::count(tally.revised, what); }

  void end_document(DocumentKind kind) { ends.push_back({std::ssize(ids), std::ssize(labels), kind}); }

  // Of the row that gave the last document.
  void remark(std::string_view clause) {
    RowTally::count(tally.remarks, std::string(clause));
    tally.first_remarked.emplace(clause, std::ssize(ends));
  }
};

}  // namespace strata::data
