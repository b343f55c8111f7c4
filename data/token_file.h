#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/reporter.h"
#include "data/held_file.h"
#include "data/token_store.h"

namespace strata::data {

// The layout of one .bin file of tokens: Megatron's with its .idx, llm.c's, or nanoGPT's bare one.
class TokenFile {
 public:
  // What a walk over the index tells.
  struct Survey {
    int64_t width = 0;  // of an id, in bytes
    int64_t tokens = 0;
    int64_t empty_documents = 0;
    int64_t documents_without_targets = 0;
    int64_t longest = 0;
  };

  // Checks only the header of the file or of its index. `bare_width` is the bytes of an id in a file with
  // neither; 0 means 2, where nothing speaks against that.
  TokenFile(const std::filesystem::path& path, int bare_width, int64_t vocabulary_size);

  const std::filesystem::path& path() const { return tokens_file_.path(); }
  std::filesystem::path index_path() const { return index_file_ ? index_file_->path() : ""; }
  int64_t documents() const { return documents_; }

  // One of these two comes before all that follows. The first checks the whole index against the file.
  void take_survey();
  void set_survey(const Survey& survey);

  const Survey& survey() const { return survey_; }
  int64_t tokens() const { return survey_.tokens; }

  // As for a HeldFile, with the index.
  void copy_into(const std::filesystem::path& folder);
  void close();

  // The first token of each document from `first` on. The one after the last starts at tokens().
  void read_starts(int64_t first, std::span<int64_t> into) const;

  // Refuses an id outside the vocabulary.
  void read_ids(int64_t first, std::span<int32_t> into) const;

 private:
  void read_index_header();
  void check_sequences();
  void check_documents();
  void check_bare(std::string_view head) const;

  HeldFile tokens_file_;
  std::optional<HeldFile> index_file_;
  int64_t vocabulary_size_;
  int64_t header_bytes_ = 0;
  int type_ = 0;  // as the index names it
  int64_t sequences_ = 0;
  int64_t documents_ = 1;
  Survey survey_;
};

// Binary token files, read where they lie.
class TokenFiles final : public TokenStore {
 public:
  // Checks the indexes and every id, and hashes the contents, unless `cache_folder` has notes of that.
  TokenFiles(std::vector<TokenFile> files, int64_t vocabulary_size, const std::filesystem::path& cache_folder,
             int threads, Reporter& reporter);

  const std::string& fingerprint() const { return fingerprint_; }

  void read_extents(int64_t first_document, std::span<DocumentExtent> into) const override;
  void read_ids(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const override;
  void read_labels(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const override;

 private:
  std::vector<TokenFile> files_;
  std::vector<int64_t> first_documents_;  // of each file
  std::vector<int64_t> first_tokens_;
  std::string fingerprint_;
};

}  // namespace strata::data
