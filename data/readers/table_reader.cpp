// Parquet and Arrow files. Apache Arrow is large and optional, so it lives in a plug-in.

#include <dlfcn.h>

#include "core/file.h"
#include "core/installation.h"
#include "data/arrow/plugin.h"
#include "data/readers/rows.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;

OpenTable* load_plugin(const fs::path& table) {
  const fs::path path = plugin_folder() / "libstrata_arrow.so";
  void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? ::dlsym(library, "strata_open_table") : nullptr;
  if (entry == nullptr) {
    throw InputError(
        "{}: Parquet and Arrow files need Strata's Arrow plug-in, which cannot be loaded ({}). Run "
        "scripts/build, which sets it up, or convert the file to JSON Lines.",
        table.string(), ::dlerror());
  }
  return reinterpret_cast<OpenTable*>(entry);
}

class TableReader final : public Reader {
 public:
  TableReader(const fs::path& path, const Encoding& encoding)
      : path_(path),
        bytes_(File::open(path).size()),
        encoding_(encoding),
        rows_(load_plugin(path)(path.c_str())) {}

  std::optional<Chunk> next() override {
    RowBlock block{.path = path_, .has_lines = false};
    try {
      while (std::ssize(block.text) < kChunkBytes && rows_->append_row(block.text, kMaxChunkBytes)) {
        block.rows.push_back({block.rows.empty() ? 0 : block.rows.back().end, block.text.size(), ++count_});
      }
    } catch (const std::exception& problem) {
      throw InputError("{}: cannot be read{}: {}", path_.string(),
                       count_ > 0 ? fmt::format(" past row {}", count_) : "", problem.what());
    }
    if (block.rows.empty()) return std::nullopt;
    const double share =
        static_cast<double>(count_) / static_cast<double>(std::max(count_, rows_->expected_rows()));
    return make_chunk(std::move(block), static_cast<int64_t>(share * static_cast<double>(bytes_)), encoding_);
  }

 private:
  fs::path path_;
  int64_t bytes_;
  Encoding encoding_;
  std::unique_ptr<TableRows> rows_;
  int64_t count_ = 0;
};

}  // namespace

std::unique_ptr<Reader> open_table(const fs::path& path, const Encoding& encoding) {
  return std::make_unique<TableReader>(path, encoding);
}

}  // namespace strata::data
