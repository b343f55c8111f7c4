// Any bytes are refused as a Megatron index, or as a .bin file without one, with an InputError. Or else they
// give documents that follow one another to the last token.

#include <algorithm>
#include <vector>

#include "data/token_file.h"
#include "tests/temporary_folder.h"

namespace strata {
namespace {

void check(const std::filesystem::path& path) {
  try {
    TokenFile file(path, 0, 50'000);
    file.take_survey();
    std::vector<int64_t> starts(file.documents() + 1);
    file.read_starts(0, starts);
    STRATA_CHECK(starts.front() == 0 && starts.back() == file.tokens() &&
                 std::is_sorted(starts.begin(), starts.end()));
    std::vector<int32_t> ids(file.tokens());
    file.read_ids(0, ids);
  } catch (const InputError&) {
    return;
  }
}

}  // namespace
}  // namespace strata

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  const strata::TemporaryFolder folder;
  folder.write("indexed.idx", bytes);
  strata::check(folder.write("indexed.bin", std::string(24, '\1')));
  strata::check(folder.write("bare.bin", bytes));
  return 0;
}
