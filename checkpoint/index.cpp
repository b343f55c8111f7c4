#include "checkpoint/index.h"

#include "checkpoint/transfers.h"
#include "core/io/checksum.h"
#include "core/random.h"
#include "core/rank_group.h"
#include "core/text.h"

namespace strata::checkpoint {
namespace {

constexpr int64_t kSealBytes = sizeof(uint64_t), kLengthBytes = sizeof(uint64_t);

uint64_t seal_of(std::span<const std::byte> block, uint64_t key) {
  return checksum(block.subspan(kSealBytes)) ^ key;
}

}  // namespace

int64_t index_bytes_for(int64_t encoded_bytes) {
  const int64_t payload = kLengthBytes + encoded_bytes;
  return whole_blocks(payload + kSealBytes * divide_up(payload, kBlockBytes - kSealBytes));
}

std::vector<Block> index_blocks(const Manifest& manifest, int file) {
  std::vector<Block> blocks;
  for (int64_t offset = 0; offset < manifest.index_bytes; offset += kBlockBytes) {
    blocks.push_back({offset, std::min(kBlockBytes, manifest.index_bytes - offset),
                      random_bits(random_bits(manifest.index_key, file), blocks.size())});
  }
  return blocks;
}

bool is_sealed(std::span<const std::byte> block, uint64_t key) {
  return from_message<uint64_t>({reinterpret_cast<const char*>(block.data()), kSealBytes}) ==
         seal_of(block, key);
}

std::string seal_index(std::string_view encoded, const Manifest& manifest, int file) {
  const std::string payload = to_message(uint64_t{encoded.size()}).append(encoded);
  std::string_view left = payload;
  std::string sealed(manifest.index_bytes, '\0');
  for (const Block& block : index_blocks(manifest, file)) {
    left.remove_prefix(left.copy(&sealed[block.offset + kSealBytes], block.bytes - kSealBytes));
    const uint64_t seal =
        seal_of(std::as_bytes(std::span(sealed).subspan(block.offset, block.bytes)), block.checksum);
    sealed.replace(block.offset, kSealBytes, to_message(seal));
  }
  STRATA_CHECK(left.empty());
  return sealed;
}

void add_index(std::string_view sealed, int file, std::string_view source, Manifest& manifest) {
  std::string payload;
  for (const Block& block : index_blocks(manifest, file))
    payload += sealed.substr(block.offset + kSealBytes, block.bytes - kSealBytes);
  Manifest index = decode_unchecked(payload.substr(kLengthBytes, from_message<uint64_t>(payload)), source);
  check_index(index, source);

  const TensorIndex listed(manifest);
  for (SavedTensor& tensor : index.tensors) {
    const SavedTensor* whole = listed.find(tensor.name, tensor.kind);
    if (whole == nullptr || whole->shape != tensor.shape || whole->dtype != tensor.dtype ||
        !whole->files.holds(file))
      throw InputError("{}: its index and the manifest disagree on {}.", source, quote(tensor.name));
    for (Extent& extent : tensor.extents) {
      extent.file = file;
      extent.offset += manifest.index_bytes;
      manifest.tensors[whole - manifest.tensors.data()].extents.push_back(extent);
    }
  }
  manifest.files[file].blocks = std::move(index.files.front().blocks);
  for (Block& block : manifest.files[file].blocks) block.offset += manifest.index_bytes;
}

}  // namespace strata::checkpoint
