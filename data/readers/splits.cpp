#include "data/readers/splits.h"

#include <algorithm>
#include <cctype>
#include <string>

namespace strata {
namespace {

namespace fs = std::filesystem;

enum class SplitName : uint8_t { none, training, validation, test, other };

constexpr std::pair<std::string_view, SplitName> kSplitWords[] = {
    {" train ", SplitName::training},        {" training ", SplitName::training},
    {" validation ", SplitName::validation}, {" valid ", SplitName::validation},
    {" val ", SplitName::validation},        {" dev ", SplitName::validation},
    {" held out ", SplitName::validation},   {" heldout ", SplitName::validation},
    {" holdout ", SplitName::validation},    {" test ", SplitName::test},
    {" testing ", SplitName::test},          {" eval ", SplitName::test},
    {" evaluation ", SplitName::test}};

// Words stand between characters that are not letters.
SplitName split_in(const fs::path& name) {
  std::string spaced = " " + name.string() + " ";
  for (char& letter : spaced) {
    const auto byte = static_cast<unsigned char>(letter);
    letter = byte > 0x7f || std::isalpha(byte) != 0 ? static_cast<char>(std::tolower(byte)) : ' ';
  }
  for (const auto& [word, split] : kSplitWords) {
    if (spaced.find(word) != std::string::npos) return split;
  }
  return SplitName::none;
}

// The outermost name decides, so train/test-results.txt is for training. Each folder of a DatasetDict is a
// split, whatever its name.
SplitName split_of(const fs::path& file, size_t common_bytes) {
  for (const fs::path& name : fs::path(file.string().substr(common_bytes))) {
    if (const SplitName split = split_in(name); split != SplitName::none) return split;
  }
  std::error_code ignored;
  return fs::exists(file.parent_path().parent_path() / "dataset_dict.json", ignored) ? SplitName::other
                                                                                     : SplitName::none;
}

}  // namespace

std::vector<fs::path> remove_other_splits(std::vector<fs::path>& files, DataUse use) {
  if (files.empty()) return {};
  const std::string first = files.front(), last = files.back();
  const size_t common_bytes = first.rfind('/', std::ranges::mismatch(first, last).in1 - first.begin()) + 1;
  std::vector<SplitName> splits;
  splits.reserve(files.size());
  for (const fs::path& file : files) splits.push_back(split_of(file, common_bytes));
  const auto has = [&](SplitName split) { return std::ranges::find(splits, split) != splits.end(); };
  if (!has(SplitName::training)) return {};
  SplitName wanted = SplitName::training;
  if (use == DataUse::held_out) {
    wanted = has(SplitName::validation) ? SplitName::validation
             : has(SplitName::test)     ? SplitName::test
                                        : SplitName::other;
    if (!has(wanted)) return {};
  }
  std::vector<fs::path> kept, removed;
  for (size_t i = 0; i < files.size(); ++i) {
    const bool is_kept = splits[i] == wanted || (use == DataUse::training && splits[i] == SplitName::none);
    (is_kept ? kept : removed).push_back(std::move(files[i]));
  }
  files = std::move(kept);
  return removed;
}

}  // namespace strata
