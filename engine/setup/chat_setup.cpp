#include <algorithm>
#include <map>

#include "data/chat/remarks.h"
#include "data/jinja/strings.h"
#include "engine/setup/defaults.h"

namespace strata::engine {
namespace {

// A base model has no template. The plain one ends a turn with a token that such a model has learnt.
void settle_plain_template(const Job& job, bool reads_train, ModelInputs& inputs, Datasets& datasets,
                           Reporter& reporter) {
  if (job.data.chat_template || job.model.from.empty() ||
      data::ChatTemplate::is_among_files_of(*inputs.tokenizer()))
    return;
  try {
    reads_train ? void(datasets.train()) : void(datasets.eval());
  } catch (const data::NeedsChatTemplate&) {
    if (!inputs.tokenizer()->end_of_sequence()) throw;
    datasets.close();
    inputs.set_chat_template(
#include "plain_template.inc"
    );
    reporter.fact("auto",
                  "data.chat_template is Strata's plain one: the rows are conversations, and the model has "
                  "no template");
  }
}

void settle_prepared_template(const Job& job, ModelInputs& inputs, Datasets& datasets, Reporter& reporter) {
  std::vector<data::TemplateSource> prepared;
  for (const data::Dataset& dataset : datasets.train())
    std::ranges::copy(dataset.prepared_templates(), std::back_inserter(prepared));
  if (prepared.empty()) return;
  const data::TemplateSource& first = prepared.front();
  for (const data::TemplateSource& other : prepared) {
    if (other.text == first.text) continue;
    throw InputError(
        "{} and {} were prepared with different chat templates. Prepare both with the same "
        "data.chat_template.",
        first.origin, other.origin);
  }
  if (first.text == inputs.tokenizer()->chat_template("default").text) return;
  if (job.data.chat_template) {
    throw InputError(
        "{} was prepared with another template than {}. Prepare it again, or set that key to auto.",
        first.origin, job.locate("data.chat_template"));
  }
  datasets.close();
  inputs.set_chat_template(first.text);
  reporter.fact("auto", fmt::format("data.chat_template is the one that {} was prepared with", first.origin));
}

// The last target that is not white space, if it is an added token.
std::optional<int32_t> answer_end(const data::Tokenizer& tokenizer, const data::Dataset& dataset,
                                  const data::DocumentExtent& row) {
  constexpr int64_t kTailTokens = 16;
  std::vector<int32_t> tail(std::min(row.length, kTailTokens));
  dataset.store().read_labels(row, row.length - std::ssize(tail), tail);
  const auto last = std::find_if(tail.rbegin(), tail.rend(), [&](int32_t id) {
    return id != data::kIgnoredLabel && !data::jinja::strip(tokenizer.decode({&id, 1})).empty();
  });
  return last != tail.rend() && tokenizer.is_added(*last) ? std::optional(*last) : std::nullopt;
}

}  // namespace

void settle_chat_template(const Job& job, job::JobUse use, ModelInputs& inputs, Datasets& datasets,
                          Reporter& reporter) {
  if (inputs.tokenizer() == nullptr) return;
  const bool reads_train = use != job::JobUse::evaluate || !job.data.has_eval();
  settle_plain_template(job, reads_train, inputs, datasets, reporter);
  if (reads_train) settle_prepared_template(job, inputs, datasets, reporter);
}

void check_chat_template(const Job& job, Datasets& datasets) {
  const std::vector<Job::Data::Source>& sources = datasets.sources();
  for (size_t i = 0; i < sources.size(); ++i) {
    const data::RowTally& tally = datasets.train()[i].store().tally();
    const auto rows_with = [&](std::string_view remark) {
      const auto found = tally.remarks.find(std::string(remark));
      return found != tally.remarks.end() ? found->second : 0;
    };
    if (rows_with(data::kLastAnswerShortened) > 0) {
      throw InputError(
          "{}: in document {} of `strata data show`, {}. Name a template that writes it in "
          "data.chat_template, or do without it: remove it, or list its field in data.columns: {{ignore: "
          "[NAME]}}.",
          sources[i].path, tally.first_remarked.at(std::string(data::kLastAnswerShortened)),
          data::kLastAnswerShortened);
    }
    int64_t conversations = 0;
    for (const auto& [form, rows] : tally.forms)
      conversations += form == "text" || form == "input_ids" ? 0 : rows;
    // A model whose own template is like that is served with stop strings already.
    if (job.data.chat_template && 2 * rows_with(data::kNoEndToken) > conversations) {
      throw InputError(
          "{}: {}. In the file of data.chat_template, end each answer with {{{{ eos_token }}}} or another "
          "token that this tokenizer has.",
          sources[i].path, data::kNoEndToken);
    }
  }
}

std::vector<int32_t> find_answer_ends(const data::Tokenizer& tokenizer, Datasets& datasets) {
  constexpr int64_t kMostRows = 256;
  std::vector<int32_t> ends;
  for (const data::Dataset& dataset : datasets.train()) {
    std::map<int32_t, int64_t> rows_by_end;
    int64_t rows = 0;
    data::ExtentCursor cursor(dataset.store());
    for (int64_t index = 0; index < dataset.document_count();
         index += 1 + dataset.document_count() / kMostRows) {
      const data::DocumentExtent& row = cursor.at(index);
      if (row.kind == data::DocumentKind::text || row.targets == 0) continue;
      ++rows;
      if (const std::optional<int32_t> end = answer_end(tokenizer, dataset, row)) ++rows_by_end[*end];
    }
    for (const auto& [id, count] : rows_by_end) {
      if (2 * count > rows) ends.push_back(id);
    }
  }
  return ends;
}

}  // namespace strata::engine
