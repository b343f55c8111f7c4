#include "launcher/data_view.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.h"
#include "launcher/terminal_text.h"

namespace strata::launcher {
namespace {

using Fate = data::Selection::Fate;
using Source = engine::DataPreview::Source;

// Nothing comes before a document's first token to predict it from.
bool is_trained(const data::Document& document, size_t position) {
  return position > 0 && document.labels[position] >= 0;
}

std::string mark_trained_tokens(const engine::DataPreview::Row& row, bool has_colour) {
  const std::vector<int32_t>& ids = row.document.input_ids;
  const size_t shown = row.pieces.empty() ? std::min<size_t>(ids.size(), engine::DataPreview::kStartTokens)
                                          : row.pieces.size();
  const std::string_view gap = row.pieces.empty() ? " " : "";
  std::string text;
  for (size_t position = 0; position < shown;) {
    const bool trained = is_trained(row.document, position);
    if (position > 0) text += gap;
    std::string run;
    for (; position < shown && is_trained(row.document, position) == trained; ++position) {
      if (!run.empty()) run += gap;
      const std::string piece = row.pieces.empty() ? std::to_string(ids[position]) : row.pieces[position];
      run += piece.empty() ? fmt::format("<{}>", ids[position]) : piece;
    }
    run = neutralize_line(run);
    text += !trained ? run : has_colour ? fmt::format("\x1b[32m⟦{}⟧\x1b[0m", run) : fmt::format("⟦{}⟧", run);
  }
  const int64_t rest =
      (row.fate == Fate::dropped ? row.tokens : row.kept_tokens) - static_cast<int64_t>(shown);
  return rest > 0 ? fmt::format("{} and {} more tokens", text, rest) : text;
}

int64_t dropped(const Source& source) {
  return source.epoch.dropped_as_long + source.epoch.dropped_without_answer;
}

double unused_share(int64_t tokens, int64_t sequences, const engine::DataPreview& preview) {
  return 1 - static_cast<double>(tokens) / static_cast<double>(sequences) /
                 static_cast<double>(preview.sequence_length);
}

std::string summarize(const Source& source, const engine::DataPreview& preview) {
  std::string text;
  const auto add = [&](std::string_view topic, const std::string& line) {
    text += fmt::format("{:<10} {}\n", topic, neutralize_line(line));
  };
  const auto add_tally = [&](std::string_view topic, const data::RowTally::Counts& counts) {
    std::vector<std::string> parts;
    for (const auto& [name, rows] : counts)
      parts.push_back(fmt::format("{} in {}", quote(name), count_of(rows, "row")));
    if (!parts.empty()) add(topic, fmt::format("{}", fmt::join(parts, ", ")));
  };
  const auto with_examples = [](int64_t count, const std::vector<int64_t>& first) {
    if (count == 0) return std::string("none");
    return fmt::format("{}: document{} {}{}", count, count == 1 ? "" : "s", fmt::join(first, ", "),
                       count > std::ssize(first) ? "..." : "");
  };
  if (preview.sources.size() > 1)
    add("source", fmt::format("{}, {:.3g}% of the sequences", source.path, 100 * source.share));
  add_tally("read as", source.tally.forms);
  add_tally("not used", source.tally.unused);
  const engine::DataPreview::Lengths& lengths = source.lengths;
  add("lengths", fmt::format("{} to {} tokens; half are within {}, and 95% within {}", lengths.shortest,
                             lengths.longest, lengths.median, lengths.percentile_95));
  add("truncated", with_examples(source.epoch.truncated, source.first_truncated));
  add("dropped", with_examples(dropped(source), source.first_dropped));
  if (source.held_out > 0) add("held out", count_of(source.held_out, "document"));
  add("an epoch",
      fmt::format("{}, {} tokens, {} trained; {} of {} tokens, {:.1f}% unfilled",
                  count_of(source.epoch.documents, "document"), source.epoch.tokens, source.epoch.targets,
                  count_of(source.sequences, "sequence"), preview.sequence_length,
                  100 * unused_share(source.epoch.tokens, source.sequences, preview)));
  return text;
}

// Of the sources together.
Json counts_as_json(std::span<const Source> sources, const engine::DataPreview& preview) {
  const auto total = [&](const auto& count) {
    int64_t sum = 0;
    for (const Source& source : sources) sum += count(source);
    return sum;
  };
  const int64_t tokens = total([](const Source& source) { return source.epoch.tokens; });
  const int64_t sequences = total([](const Source& source) { return source.sequences; });
  return Json::Object{{"documents", total([](const Source& source) { return source.documents; })},
                      {"tokens", tokens},
                      {"target_tokens", total([](const Source& source) { return source.epoch.targets; })},
                      {"sequences_per_epoch", sequences},
                      {"truncated", total([](const Source& source) { return source.epoch.truncated; })},
                      {"dropped", total(dropped)},
                      {"held_out", total([](const Source& source) { return source.held_out; })},
                      {"unfilled", unused_share(tokens, sequences, preview)}};
}

Json source_as_json(const Source& source, const engine::DataPreview& preview) {
  const engine::DataPreview::Lengths& lengths = source.lengths;
  Json json = counts_as_json({&source, 1}, preview);
  json.set("path", source.path);
  json.set("share", source.share);
  json.set("lengths", Json::Object{{"min", lengths.shortest},
                                   {"median", lengths.median},
                                   {"p95", lengths.percentile_95},
                                   {"max", lengths.longest}});
  json.set("forms", Json::Object(source.tally.forms.begin(), source.tally.forms.end()));
  json.set("unused_fields", Json::Object(source.tally.unused.begin(), source.tally.unused.end()));
  return json;
}

}  // namespace

std::string preview_as_text(const engine::DataPreview& preview, bool has_colour) {
  std::string text;
  for (const Source& source : preview.sources) {
    if (!text.empty()) text += '\n';
    for (const engine::DataPreview::Row& row : source.rows) {
      const std::string fate = row.fate == Fate::dropped     ? "dropped"
                               : row.fate == Fate::truncated ? fmt::format("truncated to {}, {} ⟦trained⟧",
                                                                           row.kept_tokens, row.targets)
                                                             : fmt::format("{} ⟦trained⟧", row.targets);
      text += fmt::format("document {}: {} token{}, {}\n  {}\n\n", row.number, row.tokens,
                          row.tokens == 1 ? "" : "s", fate, mark_trained_tokens(row, has_colour));
    }
    text += summarize(source, preview);
  }
  return text;
}

// Rows are written directly: they hold only integers, and a document may have millions.
std::string preview_as_json(const engine::DataPreview& preview) {
  std::string rows;
  Json::Array sources;
  for (const Source& source : preview.sources) {
    for (const engine::DataPreview::Row& row : source.rows) {
      if (row.fate == Fate::dropped) continue;
      rows += fmt::format(R"({}{{"input_ids":[{}],"labels":[{}]}})", rows.empty() ? "" : ",",
                          fmt::join(row.document.input_ids, ","), fmt::join(row.document.labels, ","));
    }
    sources.push_back(source_as_json(source, preview));
  }
  Json counts = counts_as_json(preview.sources, preview);
  counts.set("sources", std::move(sources));
  return fmt::format("{{\"rows\":[{}],{}\n", rows, counts.dump().substr(1));
}

}  // namespace strata::launcher
