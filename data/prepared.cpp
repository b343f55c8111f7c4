#include "data/prepared.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "core/file.h"
#include "core/hash.h"
#include "core/text.h"
#include "data/cache_folder.h"
#include "data/hdf5_file.h"
#include "data/readers/rows.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;
using Shape = std::vector<int64_t>;

constexpr int64_t kFormat = 1;
constexpr int64_t kEntriesAtOnce = int64_t{1} << 16;  // read or written

// Of what each id means. Unlike Tokenizer::fingerprint, it must never change between versions of Strata.
std::string vocabulary_digest(const Tokenizer& tokenizer) {
  std::string spellings;
  for (int32_t id = 0; id < tokenizer.vocabulary_size(); ++id)
    spellings.append(tokenizer.decode({&id, 1})) += '\0';
  return digest(spellings);
}

// Fills one array from its start.
class Column {
 public:
  Column(Hdf5File& file, std::string name, int64_t length, int bytes)
      : file_(file), name_(std::move(name)), length_(length) {
    file.create(name_, length, bytes);
  }

  void append(int64_t value) {
    values_.push_back(value);
    if (std::ssize(values_) < kEntriesAtOnce && done_ + std::ssize(values_) < length_) return;
    file_.write(name_, done_, values_);
    done_ += std::ssize(values_);
    values_.clear();
  }

 private:
  Hdf5File& file_;
  std::string name_;
  int64_t length_;
  int64_t done_ = 0;
  std::vector<int64_t> values_;
};

void write_arrays(const TokenStore& store, Hdf5File& file, Reporter& reporter) {
  const TokenCounts& counts = store.counts();
  Column ids(file, "input_ids", counts.tokens, 4), offsets(file, "offsets", counts.documents + 1, 8),
      kinds(file, "kinds", counts.documents, 1);
  std::optional<Column> labels;
  if (counts.labels > 0) labels.emplace(file, "labels", counts.tokens, 4);
  offsets.append(0);
  ExtentCursor cursor(store);
  std::vector<int32_t> part;
  for (int64_t index = 0, done = 0; index < counts.documents; ++index) {
    const DocumentExtent& document = cursor.at(index);
    for (int64_t from = 0; from < document.length; from += kEntriesAtOnce) {
      part.resize(std::min(kEntriesAtOnce, document.length - from));
      store.read_ids(document, from, part);
      for (const int32_t id : part) ids.append(id);
      if (!labels) continue;
      store.read_labels(document, from, part);
      for (const int32_t label : part) labels->append(label);
    }
    const int64_t before = std::exchange(done, done + document.length);
    offsets.append(done);
    kinds.append(static_cast<int64_t>(document.kind));
    if (counts.tokens > 64 * kEntriesAtOnce &&
        (done / kEntriesAtOnce > before / kEntriesAtOnce || done == counts.tokens))
      reporter.progress("writing", 4 * done, 4 * counts.tokens);
  }
}

// What a killed `data prepare` left of this file. HDF5 locks one that it is writing.
void remove_partial_copies(const fs::path& path) {
  const std::string start = path.filename().string() + ".";
  std::error_code ignored;
  for (const fs::path& other : fs::directory_iterator(fs::absolute(path).parent_path(), ignored)) {
    const std::string name = other.stem();
    if (other.extension() == ".partial" && name.starts_with(start) && name.size() > start.size() &&
        name.find_first_not_of("0123456789", start.size()) == std::string::npos)
      remove_unless_in_use(other);
  }
}

class PreparedReader final : public Reader {
 public:
  PreparedReader(const fs::path& path, const Encoding& encoding)
      : bytes_(File::open(path).size()), file_(path, Hdf5File::Mode::read), encoding_(encoding) {
    if (const int64_t format = file_.number("strata_dataset").value_or(kFormat); format != kFormat)
      refuse("the dataset has format {}, and this version of Strata reads format {}. Use a newer one.",
             format, kFormat);
    const std::optional<std::string> vocabulary = file_.text("vocabulary");
    if (vocabulary && encoding.tokenizer != nullptr && *vocabulary != vocabulary_digest(*encoding.tokenizer))
      refuse(
          "the dataset was prepared with another tokenizer than this job's. Run `strata data prepare` "
          "again.");
    shape_ = file_.shape("input_ids").value_or(Shape());
    const Shape offsets = file_.shape("offsets").value_or(Shape());
    const bool is_flat = shape_.size() == 1 && offsets.size() == 1 && offsets[0] > 0;
    if (!is_flat && (shape_.size() != 2 || !offsets.empty() || shape_[1] > kMaxChunkBytes / 8))
      refuse("a dataset needs \"input_ids\" as rows by tokens, or as one dimension beside \"offsets\".");
    documents_ = is_flat ? offsets[0] - 1 : shape_[0];
    has_labels_ = has("labels", shape_);
    has_mask_ = has("attention_mask", shape_);
    has_kinds_ = has("kinds", {documents_});
    for (const char* name : {"loss_mask", "completion_mask", "assistant_masks", "target_ids", "label"}) {
      if (file_.shape(name))
        refuse("\"{}\" is not supported. Give \"labels\", with -100 for tokens without loss.", name);
    }
    if (is_flat ? has_mask_ : has_kinds_)
      refuse("\"attention_mask\" goes with rows, and \"kinds\" with \"offsets\".");
    if (is_flat &&
        (file_.read("offsets", 0, 1)[0] != 0 || file_.read("offsets", documents_, 1)[0] != shape_[0]))
      refuse("\"offsets\" must start at 0 and end at {}, the length of \"input_ids\".", shape_[0]);
  }

  std::optional<Chunk> next() override {
    if (document_ == documents_) return std::nullopt;
    return shape_.size() == 1 ? next_documents() : next_rows();
  }

 private:
  template <typename... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) const {
    throw InputError("{}: {}", file_.path().string(), fmt::format(format, std::forward<Args>(args)...));
  }

  bool has(const char* name, const Shape& expected) {
    const std::optional<Shape> shape = file_.shape(name);
    if (shape && *shape != expected)
      refuse("\"{}\" has the shape [{}], and needs [{}].", name, fmt::join(*shape, ", "),
             fmt::join(expected, ", "));
    return shape.has_value();
  }

  int64_t file_offset() const {
    return static_cast<int64_t>(static_cast<double>(bytes_) * static_cast<double>(document_) /
                                static_cast<double>(documents_));
  }

  Chunk next_rows() {
    const int64_t width = shape_[1],
                  count = std::min(kEntriesAtOnce / (width + 1) + 1, documents_ - document_);
    std::vector<std::string> rows(count, "{");
    for (const auto& [name, is_there] :
         {std::pair{"input_ids", true}, {"labels", has_labels_}, {"attention_mask", has_mask_}}) {
      if (!is_there) continue;
      const std::vector<int64_t> values = file_.read(name, document_, count);
      for (int64_t row = 0; row < count; ++row)
        rows[row] +=
            fmt::format("\"{}\":[{}],", name, fmt::join(std::span(values).subspan(row * width, width), ","));
    }
    RowBlock block{.path = file_.path(), .has_lines = false};
    for (std::string& row : rows) {
      row.back() = '}';
      block.rows.push_back({block.text.size(), block.text.size() + row.size(), ++document_});
      block.text += row;
    }
    return make_chunk(std::move(block), file_offset(), encoding_);
  }

  std::vector<int32_t> read_ids(const std::string& name, int64_t end) {
    const std::vector<int64_t> values = file_.read(name, token_, end - token_);
    for (const int64_t& id : values) {
      if ((id >= 0 && id < encoding_.vocabulary_size) || (id == kIgnoredLabel && name == "labels")) continue;
      refuse("{}[{}] is {}, outside the model's vocabulary of {}.", name, token_ + (&id - values.data()), id,
             encoding_.vocabulary_size);
    }
    return {values.begin(), values.end()};
  }

  // About a block of tokens. Text may be of any length, so it may run on into the next.
  Chunk next_documents() {
    const int64_t count = std::min(kEntriesAtOnce / 64, documents_ - document_);
    const std::vector<int64_t> offsets = file_.read("offsets", document_, count + 1);
    const std::vector<int64_t> kinds = has_kinds_
                                           ? file_.read("kinds", document_, count)
                                           : std::vector(count, static_cast<int64_t>(DocumentKind::row));
    TokenBatch batch;
    int64_t end = token_;
    for (int64_t i = 0; i < count && end - token_ < kEntriesAtOnce; ++i, ++document_) {
      if (offsets[i + 1] < offsets[i] || offsets[i + 1] > shape_[0] || kinds[i] < 0 || kinds[i] > 2)
        refuse("\"offsets\" must rise and \"kinds\" be 0, 1 or 2, which fails at entry {}.", document_);
      const auto kind = static_cast<DocumentKind>(kinds[i]);
      const bool has_labels = has_labels_ && kind != DocumentKind::text;
      if (offsets[i + 1] - end > (has_labels ? kMaxChunkBytes : kEntriesAtOnce)) {
        if (has_labels)
          refuse("document {} has labels and more than {} tokens, which is the limit.", document_ + 1,
                 format_count(kMaxChunkBytes));
        end += kEntriesAtOnce;
        break;
      }
      const int64_t labels = batch.ends.empty() ? 0 : batch.ends.back().labels,
                    length = offsets[i + 1] - offsets[i];
      end = offsets[i + 1];
      if (length > 0) batch.ends.push_back({end - token_, labels + (has_labels ? length : 0), kind});
    }
    batch.ids = read_ids("input_ids", end);
    if (!batch.ends.empty() && batch.ends.back().labels > 0) {
      const std::vector<int32_t> all = read_ids("labels", end);
      for (const TokenBatch::End& last : batch.ends) {
        const int64_t length = last.labels - std::ssize(batch.labels);
        batch.labels.insert(batch.labels.end(), all.begin() + last.ids - length, all.begin() + last.ids);
      }
    }
    token_ = end;
    return {file_offset(), [batch = std::move(batch)](TokenBatch& into) mutable { into = std::move(batch); }};
  }

  int64_t bytes_;
  Hdf5File file_;
  Encoding encoding_;
  Shape shape_;  // of input_ids
  int64_t documents_ = 0;
  int64_t document_ = 0;
  int64_t token_ = 0;
  bool has_labels_ = false;
  bool has_mask_ = false;
  bool has_kinds_ = false;
};

}  // namespace

void write_prepared(const TokenStore& store, const Tokenizer* tokenizer, const fs::path& path,
                    Reporter& reporter) {
  remove_partial_copies(path);
  const fs::path partial = fmt::format("{}.{}.partial", path.string(), ::getpid());
  std::error_code error;
  try {
    Hdf5File file(partial, Hdf5File::Mode::create);
    file.set("strata_dataset", kFormat);
    if (tokenizer != nullptr) file.set("vocabulary", vocabulary_digest(*tokenizer));
    if (tokenizer != nullptr && store.counts().conversations > 0 &&
        !tokenizer->chat_template("default").text.empty())
      file.set("chat_template", tokenizer->chat_template("default").text);
    write_arrays(store, file, reporter);
    file.close();
    File::open(partial).sync();
    fs::rename(partial, path, error);
    if (error) throw Error("{}: cannot write: {}.", path.string(), error.message());
  } catch (...) {
    fs::remove(partial, error);
    throw;
  }
}

std::string prepared_chat_template(const fs::path& path) {
  return Hdf5File(path, Hdf5File::Mode::read).text("chat_template").value_or("");
}

std::unique_ptr<Reader> open_prepared(const fs::path& path, const Encoding& encoding) {
  return std::make_unique<PreparedReader>(path, encoding);
}

}  // namespace strata::data
