#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/hash.h"
#include "core/parallel_for.h"
#include "core/rank_group.h"
#include "data/file_notes.h"
#include "data/token_file.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;

std::string check_and_hash(const TokenFile& file, int threads, Reporter& reporter) {
  constexpr int64_t kBlock = int64_t{1} << 18, kRound = 256 * kBlock;
  std::string result;
  if (!file.index_path().empty()) {
    const File index = File::open(file.index_path());
    result = digest_file(index, index.size(), threads, [](int64_t /*done*/) {});
  }
  for (int64_t start = 0; start < file.tokens(); start += kRound) {
    const int64_t end = std::min(file.tokens(), start + kRound);
    std::vector<std::string> digests((end - start + kBlock - 1) / kBlock);
    parallel_for(std::ssize(digests), threads, [&](int64_t block) {
      thread_local std::vector<int32_t> ids;
      ids.resize(std::min(kBlock, end - start - block * kBlock));
      file.read_ids(start + block * kBlock, ids);
      digests[block] = digest({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int32_t)});
    });
    for (const std::string& block : digests) result += block;
    result = digest(result);
    if (file.tokens() > kRound)
      reporter.progress("checking tokens", end * file.survey().width, file.tokens() * file.survey().width);
  }
  return result;
}

// Its finding is the file's survey, and then its digest.
Examination examination_of(TokenFile& file, int64_t vocabulary_size, int threads, Reporter& reporter) {
  std::vector<fs::path> files = {file.path()};
  if (!file.index_path().empty()) files.push_back(file.index_path());
  return {files, fmt::format("ids of {} bytes below {}", file.survey().width, vocabulary_size),
          [&file, threads, &reporter] {
            file.take_survey();
            return to_message(file.survey()) + check_and_hash(file, threads, reporter);
          }};
}

size_t file_holding(const std::vector<int64_t>& firsts, int64_t position) {
  return std::ranges::upper_bound(firsts, position) - firsts.begin() - 1;
}

}  // namespace

TokenFiles::TokenFiles(std::vector<TokenFile> files, int64_t vocabulary_size, const fs::path& cache_folder,
                       int threads, Reporter& reporter)
    : files_(std::move(files)) {
  std::vector<Examination> examinations;
  examinations.reserve(files_.size());
  for (TokenFile& file : files_)
    examinations.push_back(examination_of(file, vocabulary_size, threads, reporter));
  for (const std::string& finding : examine(examinations, cache_folder, reporter)) {
    TokenFile& file = files_[first_tokens_.size()];
    file.set_survey(from_message<TokenFile::Survey>(finding));
    first_documents_.push_back(counts_.documents);
    first_tokens_.push_back(counts_.tokens);
    counts_.documents += file.documents();
    counts_.tokens += file.tokens();
    counts_.targets += file.tokens() - (file.documents() - file.survey().empty_documents);
    counts_.documents_without_targets += file.survey().documents_without_targets;
    counts_.longest = std::max(counts_.longest, file.survey().longest);
    fingerprint_ = digest(fingerprint_ + finding.substr(sizeof(TokenFile::Survey)));
  }
  counts_.texts = counts_.documents;
}

void TokenFiles::read_extents(int64_t first_document, std::span<DocumentExtent> into) const {
  STRATA_CHECK(first_document >= 0 && first_document + std::ssize(into) <= counts_.documents);
  std::array<int64_t, 257> starts{};
  for (int64_t done = 0, count = 0; done < std::ssize(into); done += count) {
    const size_t file = file_holding(first_documents_, first_document + done);
    const int64_t first = first_document + done - first_documents_[file];
    count = std::min({std::ssize(into) - done, files_[file].documents() - first, std::ssize(starts) - 1});
    files_[file].read_starts(first, std::span(starts).first(count + 1));
    for (int64_t i = 0; i < count; ++i) {
      const int64_t length = starts[i + 1] - starts[i];
      into[done + i] = {.first_token = first_tokens_[file] + starts[i],
                        .length = length,
                        .first_label = -1,
                        .targets = std::max<int64_t>(length - 1, 0),
                        .kind = DocumentKind::text,
                        .first_target = 1};
    }
  }
}

void TokenFiles::read_ids(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const {
  STRATA_CHECK(from >= 0 && from + std::ssize(into) <= document.length);
  for (int64_t next = document.first_token + from; !into.empty();) {
    const size_t file = file_holding(first_tokens_, next);
    const int64_t first = next - first_tokens_[file];
    const int64_t count = std::min(std::ssize(into), files_[file].tokens() - first);
    files_[file].read_ids(first, into.first(count));
    into = into.subspan(count);
    next += count;
  }
}

void TokenFiles::read_labels(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const {
  read_ids(document, from, into);
}

}  // namespace strata::data
