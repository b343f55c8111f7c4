#include "data/readers/byte_stream.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace strata::data {

class ByteStream::Decompressor {
 public:
  Decompressor() = default;
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  virtual ~Decompressor() = default;

  // Takes from the start of `input`, and fills `output` from `filled` on. Returns what is wrong, or null.
  virtual const char* step(std::string_view& input, std::string& output, size_t& filled) = 0;

  std::string_view name;
  bool is_between_frames = false;
};

namespace {

class Gzip final : public ByteStream::Decompressor {
 public:
  Gzip() {
    name = "gzip";
    if (inflateInit2(&stream_, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
  }
  ~Gzip() override { inflateEnd(&stream_); }

  const char* step(std::string_view& input, std::string& output, size_t& filled) override {
    if (std::exchange(is_between_frames, false)) inflateReset(&stream_);
    stream_.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream_.avail_in = input.size();
    stream_.next_out = reinterpret_cast<Bytef*>(output.data() + filled);
    stream_.avail_out = output.size() - filled;
    const int status = inflate(&stream_, Z_NO_FLUSH);
    input.remove_prefix(input.size() - stream_.avail_in);
    filled = output.size() - stream_.avail_out;
    is_between_frames = status == Z_STREAM_END;
    if (status == Z_OK || status == Z_STREAM_END || status == Z_BUF_ERROR) return nullptr;
    return stream_.msg != nullptr ? stream_.msg : zError(status);
  }

 private:
  z_stream stream_{};
};

class Zstd final : public ByteStream::Decompressor {
 public:
  Zstd() : context_(ZSTD_createDCtx()) {
    name = "zstd";
    if (context_ == nullptr) throw std::bad_alloc();
    ZSTD_DCtx_setParameter(context_, ZSTD_d_windowLogMax, 31);  // as `zstd --long=31` writes
  }
  ~Zstd() override { ZSTD_freeDCtx(context_); }

  const char* step(std::string_view& input, std::string& output, size_t& filled) override {
    ZSTD_inBuffer from{input.data(), input.size(), 0};
    ZSTD_outBuffer into{output.data(), output.size(), filled};
    const size_t status = ZSTD_decompressStream(context_, &into, &from);
    input.remove_prefix(from.pos);
    filled = into.pos;
    is_between_frames = status == 0;
    return ZSTD_isError(status) != 0 ? ZSTD_getErrorName(status) : nullptr;
  }

 private:
  ZSTD_DCtx* context_;
};

}  // namespace

ByteStream::ByteStream(const std::filesystem::path& path, int64_t block_bytes)
    : file_(File::open(path)), size_(file_.size()), block_bytes_(block_bytes) {
  const std::string start = file_.read_at(0, std::min<int64_t>(size_, 4));
  if (start.starts_with("\x1f\x8b\x08")) decompressor_ = std::make_unique<Gzip>();
  if (start == "\x28\xb5\x2f\xfd" || start == "\x50\x2a\x4d\x18") decompressor_ = std::make_unique<Zstd>();
}

ByteStream::~ByteStream() = default;

std::string ByteStream::read_stored() {
  std::string block = file_.read_at(offset_, std::min(block_bytes_, size_ - offset_));
  offset_ += std::ssize(block);
  return block;
}

std::string ByteStream::read() {
  if (!decompressor_) return read_stored();
  std::string block(block_bytes_, '\0');
  std::string_view input = compressed_;
  size_t filled = 0;
  while (filled < block.size()) {
    if (input.empty()) input = compressed_ = read_stored();
    const bool is_final = input.empty();
    if (is_final && decompressor_->is_between_frames) break;
    const size_t before = filled;
    const char* problem = decompressor_->step(input, block, filled);
    if (problem == nullptr && is_final && filled == before && !decompressor_->is_between_frames)
      problem = "it ends early";
    if (problem != nullptr) {
      throw InputError("{}: the {} data is damaged near byte {}: {}. Copy or download the file again.",
                       path().string(), decompressor_->name, offset_ - std::ssize(input), problem);
    }
  }
  compressed_.erase(0, compressed_.size() - input.size());
  block.resize(filled);
  return block;
}

}  // namespace strata::data
