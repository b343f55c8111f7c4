#include "data/dataset.h"

#include <sys/resource.h>

#include <algorithm>
#include <limits>

#include "core/file.h"
#include "core/hash.h"
#include "core/text.h"
#include "data/file_notes.h"
#include "data/prepared.h"
#include "data/readers/conversations.h"
#include "data/text.h"
#include "data/token_cache.h"
#include "data/token_file.h"
#include "data/tokenize_files.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;

fs::file_time_type modified_time(const fs::path& path) {
  std::error_code ignored;
  return fs::last_write_time(path, ignored);
}

std::vector<DataFile> find_files(const DatasetSource& source, Reporter& reporter) {
  std::vector<DataFile> files;
  std::vector<fs::path> empty;
  for (const fs::path& path : list_data_files(source.path, source.context, reporter)) {
    const File file = File::open(path);
    if (file.size() == 0) {
      empty.push_back(path);
    } else {
      files.push_back({path, detect_format(file, source.rows, reporter), file.size(), modified_time(path)});
    }
  }
  if (files.empty()) throw InputError("{}: the dataset is empty.", source.path);
  if (!empty.empty()) {
    reporter.notice(
        fmt::format("{} is empty{}.", empty.front().string(),
                    empty.size() > 1 ? fmt::format(", like {} more of the files", empty.size() - 1) : ""));
  }
  return files;
}

bool has_chat_template(const DatasetSource& source) {
  return source.chat && source.tokenizer != nullptr && ChatTemplate::is_among_files_of(*source.tokenizer);
}

// Checkpoints keep the fingerprint, so an option that is left alone must add nothing to it.
std::string with_options(std::string fingerprint, const RowOptions& rows) {
  if (!rows.encoding.empty() && plain_name(rows.encoding) != "utf8")
    fingerprint = digest(fingerprint + plain_name(rows.encoding));
  if (rows.columns.empty() && rows.roles.empty() && rows.turns == AssistantTurns::all) return fingerprint;
  const auto as_json = [](const Renaming& names) { return Json::Object(names.begin(), names.end()); };
  return digest(
      fingerprint +
      Json(Json::Array{as_json(rows.columns), as_json(rows.roles), static_cast<int>(rows.turns)}).dump());
}

std::string fingerprint_of(const std::vector<DataFile>& files, const DatasetSource& source,
                           Reporter& reporter) {
  constexpr int64_t kQuietBytes = int64_t{256} << 20;
  int64_t total_bytes = 0;
  std::vector<Examination> examinations;
  for (const DataFile& file : files) {
    examinations.push_back(
        {{file.path}, fmt::format("its first {} bytes", file.bytes), [&, before = total_bytes] {
           return digest_file(File::open(file.path), file.bytes, source.threads, [&](int64_t done) {
             if (total_bytes > kQuietBytes) reporter.progress("reading data", before + done, total_bytes);
           });
         }});
    total_bytes += file.bytes;
  }
  std::string fingerprint = source.tokenizer != nullptr ? source.tokenizer->fingerprint() : "none";
  const std::vector<std::string> contents = examine(examinations, source.cache_folder, reporter);
  for (size_t i = 0; i < files.size(); ++i)
    fingerprint = digest(fmt::format("{} {} {}", fingerprint, files[i].format.name, contents[i]));
  return with_options(fingerprint, source.rows);
}

// Otherwise the new contents would be cached under the fingerprint of the old.
void check_unchanged(const std::vector<DataFile>& files) {
  for (const DataFile& file : files) {
    if (File::open(file.path).size() != file.bytes || modified_time(file.path) != file.modified) {
      throw InputError("{}: the file changed while it was read. Run again once it is complete.",
                       file.path.string());
    }
  }
}

int64_t id_limit(const DatasetSource& source) {
  return std::min<int64_t>(source.vocabulary_size, std::numeric_limits<int32_t>::max());
}

// Only a cache that holds conversations depends on the chat template, and so on the date.
TokenCache open_or_build(const fs::path& path, const fs::path& chat_path, const std::vector<DataFile>& files,
                         const DatasetSource& source, Reporter& reporter) {
  const auto existing = [&] { return path_exists(chat_path) ? chat_path : path; };
  // A cache with an id outside this model's vocabulary is passed over: reading the files names the line.
  const auto fits = [&](const TokenCache& cache) {
    return cache.counts().highest_id < source.vocabulary_size;
  };
  if (auto cache = TokenCache::open(existing()); cache && fits(*cache)) return std::move(*cache);
  const CacheLock lock(path, reporter);
  auto cache = TokenCache::open(existing());
  if (cache && fits(*cache)) return std::move(*cache);
  if (!cache && path_exists(existing()))
    reporter.notice(fmt::format("{} is damaged, so the data is tokenized again.", existing().string()));
  std::optional<LazyChatTemplate> chat;
  if (has_chat_template(source)) chat.emplace(*source.tokenizer, *source.chat);
  const Encoding encoding{source.tokenizer, id_limit(source), &source.rows, chat ? &*chat : nullptr};
  TokenCache built = TokenCache::build(path, chat_path, [&](const TokenCache::Append& append) {
    tokenize_files(files, encoding, source.threads, reporter, append);
    check_unchanged(files);
  });
  trim_cache(built.counts().conversations > 0 ? chat_path : path, source.cache_limit_bytes);
  return built;
}

// Returns the fingerprint too.
std::pair<TokenCache, std::string> open_cached(const std::vector<DataFile>& files,
                                               const DatasetSource& source, Reporter& reporter) {
  const std::string plain = fingerprint_of(files, source, reporter);
  const std::string ignored =
      Json(Json::Array(source.rows.ignored.begin(), source.rows.ignored.end())).dump();
  const auto path_of = [&](const std::string& key, const std::string& day) {
    return source.cache_folder /
           fmt::format("{}{}.v{}.tokens", digest(key + ignored), day, TokenCache::kVersion);
  };
  fs::path path = path_of(plain, ""), chat_path = path;
  std::string with_chat = plain;
  if (has_chat_template(source)) {
    with_chat = digest(plain + ChatTemplate::fingerprint(*source.tokenizer, *source.chat));
    // Whether there is a template decides the form of a row that has both text and a conversation.
    path = path_of(plain + "template", "");
    // The day stands apart in the name, so that the files of other days can be found and removed.
    const ChatOptions undated = {std::chrono::sys_days(), source.chat->variables};
    const int64_t day = std::chrono::sys_days(source.chat->date).time_since_epoch().count();
    chat_path = path_of(plain + ChatTemplate::fingerprint(*source.tokenizer, undated),
                        ChatTemplate::uses_date(*source.tokenizer) ? fmt::format(".{}", day) : "");
  }
  TokenCache cache = open_or_build(path, chat_path, files, source, reporter);
  std::string fingerprint = cache.counts().conversations > 0 ? with_chat : plain;
  if (!cache.tally().revised.empty()) fingerprint = digest(fingerprint + ignored);
  return {std::move(cache), std::move(fingerprint)};
}

std::shared_ptr<TokenFiles> open_in_place(const std::vector<DataFile>& files, const DatasetSource& source,
                                          Reporter& reporter) {
  // A copy of a small source outlasts even `cp` over it. A corpus may have more shards than a process may
  // keep open.
  int64_t bytes = 0;
  for (const DataFile& file : files) bytes += file.bytes;
  rlimit open_files{};
  ::getrlimit(RLIMIT_NOFILE, &open_files);
  std::vector<TokenFile> opened;
  for (const DataFile& file : files) {
    if (file.format.open != nullptr) {
      throw InputError(
          "{}: {} lies among binary token files, which are read in another way. Name only those, as "
          "with *.bin, or list the two as separate sources.",
          source.path, quote(file.path.filename().string()));
    }
    TokenFile& tokens = opened.emplace_back(file.path, source.token_bytes, id_limit(source));
    const auto lowest_free_descriptor = static_cast<rlim_t>(File::open(file.path).descriptor());
    if (lowest_free_descriptor > open_files.rlim_cur / 4) {
      tokens.close();
    } else if (bytes < kLargeBytes) {
      tokens.copy_into(source.cache_folder);
    }
  }
  return std::make_shared<TokenFiles>(std::move(opened), id_limit(source), source.cache_folder,
                                      source.threads, reporter);
}

void report_rows(const TokenStore& store, const DatasetSource& source, Reporter& reporter) {
  int64_t all_rows = 0;
  for (const auto& [form, rows] : store.tally().forms) all_rows += rows;
  for (const auto& [clause, rows] : store.tally().remarks) {
    reporter.notice(fmt::format("{}: in {} of {} rows, {}. The first is document {} of `strata data show`.",
                                source.path, rows, all_rows, clause,
                                store.tally().first_remarked.at(clause)));
  }
  for (const auto& [own, theirs] : source.rows.columns) {
    if (own != "role" && own != "content" && !store.tally().forms.empty() &&
        !store.tally().renamed.contains(own))
      reporter.notice(fmt::format("{}: data.columns names {} as \"{}\", but no row is read by it.",
                                  source.path, quote(theirs), own));
  }
}

void check_targets(const TokenCounts& counts, const std::string& source, Reporter& reporter) {
  if (counts.documents == 0) throw InputError("{}: the dataset is empty.", source);
  if (counts.targets == 0) {
    throw InputError(
        "{}: there is nothing to train on: no target in any of its {} documents. A target is a token after a "
        "document's first whose label is not -100, or in a conversation a token of an assistant's turn.",
        source, counts.documents);
  }
  if (counts.documents_without_targets > 0 && counts.conversations < counts.documents) {  // those are dropped
    reporter.notice(fmt::format("{}: no target in {} of {} documents (a single token, or all labels -100).",
                                source, counts.documents_without_targets, counts.documents));
  }
}

}  // namespace

Dataset Dataset::open(const DatasetSource& source, Reporter& reporter) {
  STRATA_CHECK(source.vocabulary_size > 0);
  const std::vector<DataFile> files = find_files(source, reporter);
  remove_leftovers(source.cache_folder);
  Dataset dataset;
  const auto keep = [&](const std::shared_ptr<TokenStore>& store, std::string identity) {
    store->set_origin({std::move(identity), source.cache_folder, source.cache_limit_bytes, source.threads});
    dataset.store_ = store;
  };
  if (std::ranges::any_of(files, [](const DataFile& file) { return file.format.open == nullptr; })) {
    const std::shared_ptr<TokenFiles> store = open_in_place(files, source, reporter);
    keep(store, store->fingerprint());
    dataset.fingerprint_ = store->fingerprint();
  } else {
    auto [cache, fingerprint] = open_cached(files, source, reporter);
    const std::string name = cache.path().filename();
    keep(std::make_shared<TokenCache>(std::move(cache)), name);
    dataset.fingerprint_ = std::move(fingerprint);
    for (const DataFile& file : files) {
      std::string text = file.format.open == open_prepared ? prepared_chat_template(file.path) : "";
      if (!text.empty()) dataset.prepared_templates_.push_back({std::move(text), file.path});
    }
  }
  for (const auto& [reason, count] : dataset.store_->tally().left_out)
    reporter.notice(fmt::format("{}: left out {} {}.", source.path, count, reason));
  check_targets(dataset.store_->counts(), source.path, reporter);
  report_rows(*dataset.store_, source, reporter);
  return dataset;
}

}  // namespace strata::data
