// Downloaded and saved datasets keep all their splits in one folder.

#include <algorithm>
#include <array>
#include <cctype>
#include <set>
#include <string>
#include <tuple>

#include "core/file.h"
#include "data/readers/file_list.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;

enum class SplitName : uint8_t { none, training, validation, test, other };

constexpr std::pair<std::string_view, SplitName> kSplitWords[] = {
    {"train", SplitName::training},        {"training", SplitName::training},
    {"validation", SplitName::validation}, {"valid", SplitName::validation},
    {"val", SplitName::validation},        {"dev", SplitName::validation},
    {"held out", SplitName::validation},   {"heldout", SplitName::validation},
    {"holdout", SplitName::validation},    {"test", SplitName::test},
    {"testing", SplitName::test},          {"eval", SplitName::test},
    {"evaluation", SplitName::test}};

// "sft_testData-0.jsonl" gives " sft test data jsonl ".
std::string spaced_words(std::string_view name) {
  std::string spaced = " ";
  bool follows_lower_case = false;
  for (const unsigned char letter : name) {
    const bool is_letter = letter > 0x7f || std::isalpha(letter) != 0;
    if (spaced.back() != ' ' && (!is_letter || (follows_lower_case && std::isupper(letter) != 0)))
      spaced += ' ';
    if (is_letter) spaced += static_cast<char>(std::tolower(letter));
    follows_lower_case = std::islower(letter) != 0;
  }
  return spaced.back() == ' ' ? spaced : spaced + ' ';
}

// What the name of one file or folder says.
struct SplitMark {
  SplitName split = SplitName::none;
  std::string before;    // the words before the split's
  bool is_bare = false;  // it says nothing else, as "test-00001-of-00002.jsonl" and "trainset" do
};

SplitMark mark_of(const std::string& name, bool is_file) {
  const std::string words = spaced_words(name),
                    stem = spaced_words(is_file ? name.substr(0, name.find('.')) : name);
  for (const auto& [word, split] : kSplitWords) {
    if (words.find(word) == std::string::npos) continue;
    for (const char* ending : {"", "set", " set", "data", " data", " dataset", " split"}) {
      const std::string sought = " " + std::string(word) + ending + " ";
      if (stem == sought || stem == sought + "of ") return {split, " ", true};
    }
    for (const char* ending : {" ", "set ", "data "}) {
      const size_t at = words.find(" " + std::string(word) + ending);
      if (at != std::string::npos) return {split, words.substr(0, at + 1)};
    }
  }
  return {};
}

// Books, articles and the folders of a corpus have such words in their titles too. So a name of theirs counts
// only beside a counterpart: wiki.test.txt beside wiki.train.txt, but not the-turing-test.txt beside
// the-great-train-robbery.txt.
class SplitFinder {
 public:
  explicit SplitFinder(const std::vector<fs::path>& files) {
    const std::string first = files.front(), last = files.back();
    common_bytes_ = first.rfind('/', std::ranges::mismatch(first, last).in1 - first.begin()) + 1;
    for (const fs::path& file : files) {
      for (const auto& [folder, mark, is_file] : marks_of(file)) {
        const bool is_training = mark.split == SplitName::training;
        names_training_ = names_training_ || is_training;
        named_.emplace(folder, is_file, mark.before, is_training);
      }
    }
  }

  // The outermost name that counts decides, so train/test-results.txt is for training. Each folder of a
  // DatasetDict is a split, whatever its name.
  SplitName split_of(const fs::path& file) const {
    if (path_exists(file.parent_path().parent_path() / "dataset_dict.json")) {
      const SplitName split = mark_of(file.parent_path().filename(), false).split;
      return split == SplitName::none ? SplitName::other : split;
    }
    const std::string words = spaced_words(file.filename().string());
    const bool is_prose =
        std::ranges::any_of(std::array{" txt ", " text ", " md "}, [&](const std::string& extension) {
          return words.ends_with(extension) || words.ends_with(extension + "gz ") ||
                 words.ends_with(extension + "zst ");
        });
    for (const auto& [folder, mark, is_file] : marks_of(file)) {
      const bool is_training = mark.split == SplitName::training;
      const bool has_counterpart =
          named_.contains({folder, is_file, mark.before, !is_training}) ||
          (mark.is_bare && named_.contains({folder, !is_file, mark.before, !is_training}));
      const bool is_table = is_file && !is_prose;
      if (has_counterpart || (mark.is_bare && (is_training || is_table)) ||
          (names_training_ && is_file && (mark.is_bare || is_table)))
        return mark.split;
    }
    return SplitName::none;
  }

 private:
  struct Marked {
    std::string folder;  // that it is in
    SplitMark mark;
    bool is_file;
  };

  std::vector<Marked> marks_of(const fs::path& file) const {
    const std::string& path = file.native();
    std::vector<Marked> marks;
    for (size_t begin = common_bytes_, end = 0; begin < path.size(); begin = end + 1) {
      end = std::min(path.find('/', begin), path.size());
      SplitMark mark = mark_of(path.substr(begin, end - begin), end == path.size());
      if (mark.split != SplitName::none)
        marks.push_back({path.substr(0, begin), std::move(mark), end == path.size()});
    }
    return marks;
  }

  size_t common_bytes_ = 0;
  bool names_training_ = false;
  std::set<std::tuple<std::string, bool, std::string, bool>>
      named_;  // folder, is a file, before, is training
};

}  // namespace

std::vector<fs::path> remove_other_splits(std::vector<fs::path>& files, DataUse use) {
  if (files.empty()) return {};
  const SplitFinder finder(files);
  std::vector<SplitName> splits;
  splits.reserve(files.size());
  for (const fs::path& file : files) splits.push_back(finder.split_of(file));
  const auto has = [&](SplitName split) { return std::ranges::find(splits, split) != splits.end(); };
  if (!has(SplitName::training) && !has(SplitName::none)) return {};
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

}  // namespace strata::data
