#include "data/arrow/plugin.h"

#include <arrow/array.h>
#include <arrow/array/util.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/utf8.h>
#include <parquet/arrow/reader.h>
#include <parquet/metadata.h>
#include <parquet/properties.h>

#include <charconv>
#include <cmath>
#include <functional>
#include <stdexcept>

#include "data/readers/json_text.h"

namespace strata::data {
namespace {

using Type = arrow::Type;
using Batch = std::shared_ptr<arrow::RecordBatch>;

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <typename T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

template <typename T>
const T& as(const arrow::Array& array) {
  return static_cast<const T&>(array);
}

class JsonWriter {
 public:
  JsonWriter(std::string& out, int64_t most_bytes)
      : out_(out), start_(std::ssize(out)), most_bytes_(most_bytes) {}

  // A struct has a place for the fields of all rows, so a null in one stands for an absent field.
  void write_fields(const arrow::FieldVector& fields, const arrow::ArrayVector& arrays, int64_t index,
                    bool keeps_nulls) {
    const char* gap = "";
    out_ += '{';
    for (size_t i = 0; i < fields.size(); ++i) {
      if (!keeps_nulls && arrays[i]->IsNull(index)) continue;
      append_json_string(fields[i]->name(), out_ += std::exchange(gap, ","));
      out_ += ':';
      write(*arrays[i], index);
    }
    out_ += '}';
  }

 private:
  void write(const arrow::Array& array, int64_t index) {
    if (array.IsNull(index)) {
      out_ += "null";
    } else {
      write_value(array, index);
    }
    if (std::ssize(out_) - start_ > most_bytes_)
      throw std::runtime_error("the next row is longer than " + std::to_string(most_bytes_ >> 20) +
                               " MiB, which is the limit.");
  }

  template <typename Array>
  void write_number(const arrow::Array& array, int64_t index) {
    const auto value = as<Array>(array).Value(index);
    char digits[32];
    const std::string_view text(digits, std::to_chars(digits, std::end(digits), value).ptr);
    out_ += std::isfinite(value) ? text : "null";
    if (std::is_floating_point_v<decltype(value)> && text.find_first_of(".en") == std::string_view::npos)
      out_ += ".0";
  }

  template <typename Array>
  void write_list(const arrow::Array& array, int64_t index) {
    const auto& list = as<Array>(array);
    out_ += '[';
    for (int64_t i = 0; i < list.value_length(index); ++i) {
      if (i > 0) out_ += ',';
      write(*list.values(), list.value_offset(index) + i);
    }
    out_ += ']';
  }

  // Older writers store text as bytes, with no annotation. Other bytes are harmless in an unused column.
  template <typename Array>
  void write_bytes(const arrow::Array& array, int64_t index) {
    const std::string_view bytes = as<Array>(array).GetView(index);
    if (arrow::util::ValidateUTF8(bytes)) return append_json_string(bytes, out_);
    out_ += R"({"unreadable type":"bytes that are not UTF-8"})";
  }

  void write_map(const arrow::MapArray& map, int64_t index) {
    out_ += '{';
    for (int64_t first = map.value_offset(index), i = first; i < first + map.value_length(index); ++i) {
      if (i > first) out_ += ',';
      append_json_string(checked(map.keys()->GetScalar(i))->ToString(), out_);
      out_ += ':';
      write(*map.items(), i);
    }
    out_ += '}';
  }

  void write_extension(const arrow::ExtensionArray& array, int64_t index) {
    if (array.extension_type()->extension_name() != "arrow.json") return write(*array.storage(), index);
    out_ += checked(array.storage()->GetScalar(index))->ToString();
  }

  void write_value(const arrow::Array& array, int64_t index) {
    switch (array.type_id()) {
      // clang-format off
      case Type::INT8: return write_number<arrow::Int8Array>(array, index);
      case Type::INT16: return write_number<arrow::Int16Array>(array, index);
      case Type::INT32: return write_number<arrow::Int32Array>(array, index);
      case Type::INT64: return write_number<arrow::Int64Array>(array, index);
      case Type::UINT8: return write_number<arrow::UInt8Array>(array, index);
      case Type::UINT16: return write_number<arrow::UInt16Array>(array, index);
      case Type::UINT32: return write_number<arrow::UInt32Array>(array, index);
      case Type::UINT64: return write_number<arrow::UInt64Array>(array, index);
      case Type::FLOAT: return write_number<arrow::FloatArray>(array, index);
      case Type::DOUBLE: return write_number<arrow::DoubleArray>(array, index);
      case Type::STRING: return append_json_string(as<arrow::StringArray>(array).GetView(index), out_);
      case Type::LARGE_STRING: return append_json_string(as<arrow::LargeStringArray>(array).GetView(index), out_);
      case Type::STRING_VIEW: return append_json_string(as<arrow::StringViewArray>(array).GetView(index), out_);
      case Type::BINARY: return write_bytes<arrow::BinaryArray>(array, index);
      case Type::LARGE_BINARY: return write_bytes<arrow::LargeBinaryArray>(array, index);
      case Type::BINARY_VIEW: return write_bytes<arrow::BinaryViewArray>(array, index);
      case Type::FIXED_SIZE_BINARY: return write_bytes<arrow::FixedSizeBinaryArray>(array, index);
      case Type::LIST_VIEW: return write_list<arrow::ListViewArray>(array, index);
      case Type::LARGE_LIST_VIEW: return write_list<arrow::LargeListViewArray>(array, index);
      case Type::LIST: return write_list<arrow::ListArray>(array, index);
      case Type::LARGE_LIST: return write_list<arrow::LargeListArray>(array, index);
      case Type::FIXED_SIZE_LIST: return write_list<arrow::FixedSizeListArray>(array, index);
      case Type::MAP: return write_map(as<arrow::MapArray>(array), index);
      case Type::EXTENSION: return write_extension(as<arrow::ExtensionArray>(array), index);
      // clang-format on
      case Type::STRUCT:
        return write_fields(array.type()->fields(), as<arrow::StructArray>(array).fields(), index, false);
      case Type::DICTIONARY: {
        const auto& coded = as<arrow::DictionaryArray>(array);
        return write(*coded.dictionary(), coded.GetValueIndex(index));
      }
      case Type::RUN_END_ENCODED: {
        const auto run =
            std::static_pointer_cast<arrow::RunEndEncodedScalar>(checked(array.GetScalar(index)));
        return write(*checked(arrow::MakeArrayFromScalar(*run->value, 1)), 0);
      }
      case Type::BOOL:
        out_ += as<arrow::BooleanArray>(array).Value(index) ? "true" : "false";
        return;
      default:
        break;
    }
    if (arrow::is_temporal(array.type_id()) || arrow::is_decimal(array.type_id()))
      return append_json_string(checked(array.GetScalar(index))->ToString(), out_);
    append_json_string(array.type()->name(),
                       out_ += "{\"unreadable type\":");  // harmless in an unused column
    out_ += '}';
  }

  std::string& out_;
  int64_t start_;
  int64_t most_bytes_;
};

class ArrowRows final : public TableRows {
 public:
  explicit ArrowRows(std::string path) : path_(std::move(path)) {}

  bool append_row(std::string& text, int64_t most_bytes) override {
    if (!next_batch_) open();
    while (!batch_ || index_ == batch_->num_rows()) {
      batch_ = next_batch_();
      index_ = 0;
      if (!batch_) return check_count();
      check(batch_->Validate());
      if (!parquet_) check(batch_->ValidateFull());  // these arrays are the file's own bytes
    }
    JsonWriter(text, most_bytes).write_fields(batch_->schema()->fields(), batch_->columns(), index_++, true);
    ++count_;
    return true;
  }

  int64_t expected_rows() const override {
    return parquet_ ? parquet_->parquet_reader()->metadata()->num_rows() : 0;
  }

 private:
  bool check_count() const {
    if (count_ < expected_rows())
      throw std::runtime_error("it should have " + std::to_string(expected_rows()) + " rows.");
    return false;
  }

  void open() {
    arrow::util::InitializeUTF8();
    const auto file = checked(arrow::io::ReadableFile::Open(path_, pool_));
    const std::string start = checked(file->Read(4))->ToString();
    check(file->Seek(0));
    auto options = arrow::ipc::IpcReadOptions::Defaults();
    options.memory_pool = pool_;
    options.use_threads = false;
    if (start == "ARRO") {
      next_batch_ = [reader = checked(arrow::ipc::RecordBatchFileReader::Open(file, options)),
                     next = 0]() mutable {
        return next < reader->num_record_batches() ? checked(reader->ReadRecordBatch(next++)) : nullptr;
      };
      return;
    }
    const std::shared_ptr<arrow::RecordBatchReader> reader =
        start == "\xff\xff\xff\xff" ? checked(arrow::ipc::RecordBatchStreamReader::Open(file, options))
                                    : open_parquet(file);
    next_batch_ = [reader] { return checked(reader->Next()); };
  }

  // Page by page, so that memory does not grow with a row group.
  std::shared_ptr<arrow::RecordBatchReader> open_parquet(
      const std::shared_ptr<arrow::io::RandomAccessFile>& file) {
    parquet::ReaderProperties pages(pool_);
    pages.enable_buffered_stream();
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches(false);
    batches.set_batch_size(128);
    batches.set_pre_buffer(false);
    batches.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file, pages));
    parquet_ = checked(builder.memory_pool(pool_)->properties(batches)->Build());
    return checked(parquet_->GetRecordBatchReader());
  }

  std::string path_;
  arrow::MemoryPool* pool_ = arrow::system_memory_pool();
  std::unique_ptr<parquet::arrow::FileReader> parquet_;
  std::function<Batch()> next_batch_;
  Batch batch_;
  int64_t index_ = 0;
  int64_t count_ = 0;
};

}  // namespace
}  // namespace strata::data

extern "C" __attribute__((visibility("default"))) strata::data::TableRows* strata_open_table(
    const char* path) {
  return new strata::data::ArrowRows(path);
}
