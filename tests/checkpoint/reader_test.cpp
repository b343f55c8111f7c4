#include "checkpoint/reader.h"

#include "core/dynamic8.h"
#include "core/io/checksum.h"
#include "core/random.h"
#include "tests/support.h"

namespace strata::checkpoint {
namespace {

// The file's blocks are short, so that they cut blocks of codes at every place that they can.
TEST(Reader, GivesAnyRectangleOfATensorWithScales) {
  constexpr int64_t kRows = 40, kColumns = 301, kStride = 320, kSkipped = 131, kOffset = 12;
  std::vector<Dynamic8Block> blocks(divide_up(kSkipped + kRows * kStride, kDynamic8Elements));
  for (int64_t i = 0; i < std::ssize(blocks) * kDynamic8Elements; ++i) {
    blocks[i / 256].scale = static_cast<float>(random_uniform(1, i));
    blocks[i / 256].codes[i % 256] = random_bits(2, i) & 0xff;
  }
  const std::string bytes =
      std::string(kOffset, 'x') +
      std::string(reinterpret_cast<const char*>(blocks.data()), blocks.size() * sizeof(Dynamic8Block));
  StoredFile file = {"a.bin"};
  for (int64_t offset = 0; offset < std::ssize(bytes); offset += 88) {
    const std::span part =
        std::span(bytes).subspan(offset, std::min<int64_t>(88, std::ssize(bytes) - offset));
    file.blocks.push_back({offset, std::ssize(part), checksum(std::as_bytes(part))});
  }
  Manifest manifest = {
      .files = {file},
      .tensors = {{.name = "w",
                   .kind = "first_moment",
                   .dtype = DType::dynamic8,
                   .shape = {kRows, kColumns},
                   .extents = {{{{0, kRows}, {0, kColumns}}, 0, kOffset, kStride, kSkipped}}}}};
  const TemporaryFolder folder;
  folder.write("a.bin", bytes);
  folder.write(std::string(kManifestName), encode(manifest));
  Reader reader(real_file_system(), folder.path());
  EXPECT_EQ(reader.manifest().format, 3);
  for (const Box box : {Box{{0, kRows}, {0, kColumns}}, Box{{7, 20}, {290, 3}}, Box{{39, 1}, {300, 1}}}) {
    std::vector<float> values(box.elements()), scales(box.elements());
    std::vector<uint8_t> codes(box.elements());
    const auto view = [&](std::vector<float>& all) {
      return Tensor::matrix(reinterpret_cast<std::byte*>(all.data()), DType::f32, box.rows.count,
                            box.columns.count);
    };
    reader.read(reader.manifest().tensors[0], box, view(values));
    reader.read_codes(reader.manifest().tensors[0], box, codes.data(), view(scales));
    for (int64_t i = 0; i < box.elements(); ++i) {
      const int64_t place = kSkipped + (box.rows.first + i / box.columns.count) * kStride +
                            box.columns.first + i % box.columns.count;
      ASSERT_EQ(codes[i], blocks[place / 256].codes[place % 256]) << i;
      ASSERT_EQ(scales[i], blocks[place / 256].scale) << i;
      ASSERT_EQ(values[i], levels_of(DType::dynamic8)[codes[i]] * scales[i]) << i;
    }
  }

  for (const auto& [offset, skipped] : {std::pair{kOffset + 4, kSkipped}, {2, 0}, {0, 256}, {kOffset, -1}}) {
    manifest.tensors[0].extents[0].offset = offset;
    manifest.tensors[0].extents[0].skipped = skipped;
    EXPECT_TRUE(refused([&] { decode(encode(manifest), "m"); }, {"outside its file"}))
        << offset << " " << skipped;
  }
}

}  // namespace
}  // namespace strata::checkpoint
