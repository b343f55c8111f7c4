// Holds the manual and configs/ to the built program.

#include <fmt/format.h>

#include <algorithm>

#include "tests/docs/mentions.h"
#include "tests/docs/rehearsal.h"

namespace strata::docs {
namespace {

Lines files_in(const fs::path& folder, const char* extension, Lines files = {}) {
  for (const fs::path& path : fs::recursive_directory_iterator(folder))
    if (path.extension() == extension) files.push_back(path);
  std::ranges::sort(files);
  return files;
}

std::string name_of_file(const testing::TestParamInfo<std::string>& info) {
  return replace_all(fs::path(info.param).stem(), R"(\W)", "_");
}

std::string faults_of_page(const fs::path& path) {
  const Page page = read_page(path);
  Lines faults = Rehearsal().follow(page);
  std::ranges::copy(check_prose(page), std::back_inserter(faults));
  return join_lines(faults);
}

class EveryPage : public testing::TestWithParam<std::string> {};

TEST_P(EveryPage, Holds) {
  const std::string faults = faults_of_page(GetParam());
  EXPECT_TRUE(faults.empty()) << faults;
}

INSTANTIATE_TEST_SUITE_P(, EveryPage, testing::ValuesIn(files_in("docs", ".md", {"README.md"})),
                         name_of_file);

class EveryConfig : public testing::TestWithParam<std::string> {};

TEST_P(EveryConfig, Runs) {
  const std::string faults = join_lines(Rehearsal().try_config(GetParam()));
  EXPECT_TRUE(faults.empty()) << faults;
}

INSTANTIATE_TEST_SUITE_P(, EveryConfig, testing::ValuesIn(files_in("configs", ".yaml")), name_of_file);

TEST(Readme, LinksEveryPage) {
  const std::string readme = contents_of("README.md");
  for (const std::string& page : files_in("docs", ".md"))
    EXPECT_NE(readme.find("(" + page + ")"), std::string::npos) << page;
}

TEST(PlantedFaults, AreFoundInPages) {
  const std::pair<const char*, const char*> cases[] = {
      {"```sh\nstrata trian job.yaml\n```", "is not a command"},
      {"```sh\nstrata train job.yaml \\\n  --fast\n```", "--fast"},
      {"```sh\nstrata train job.yaml train.steps=many\n```", "'many'"},
      {"```sh\nstrata train job.yaml  # exits with 75\n```", "exits with 0, not 75"},
      {"```sh\nstrata report runs/demo\nstrata train job.yaml\n```",
       "`strata report runs/demo` exits with 2"},
      {"1. A list\n   ```bash\n   mpirun -np 2 strata train job.yaml parallel.tensor=3\n   ```",
       "parallel.tensor"},
      {"```console\n$ strata generate openai/gpt2 --prompt A\nA tale\n```", "HF_HUB_OFFLINE"},
      {"```sh\ncd runs && rsync -a . elsewhere\n```", "no rule for `rsync"},
      {"```sh\nscripts/gone\n```", "no script"},
      {"```sh\nscripts/gpu-check --to build\n```", "--to is no known flag"},
      {"```sh\nbenchmarks/compare.py --round 1\n```", "--round is no known flag"},
      {"```sh\ncmake -S . -DSTRATA_TEST=ON\n```", "-DSTRATA_TEST is no known flag"},
      {"```yaml\noptimizer: {rate: 1}\n```", "rate"},
      {"```yaml\nmodel: {freeze: [no_such_tensor]}\n```", "no_such_tensor"},
      {"```yaml\noutput: runs/a\ndata: {train: my-text.txt}\n```", "model"},
      {"```yaml\nnodes: [{gpu: Z100}]\n```", "Z100"},
      {"```\n  build/release/bin/strata doctor\n```", "belongs in a block marked"},
      {"```zsh\nstrata doctor\n```", "no rule for blocks of zsh"},
      {"See [this](gone.md).", "leads to no file"},
      {"# A title\nSee [this](#a-title) and [that](page.md#title).", "page.md#title leads to no heading"},
      {"See `core/gone.h`.", "does not exist"},
      {"Run `benchmarks/soak.py --hours 2`.", "--hours is no known flag"},
  };
  const TemporaryFolder folder;
  for (const auto& [page, fault] : cases)
    EXPECT_TRUE(mentions(faults_of_page(folder.write("page.md", page)), {"page.md:", fault})) << page;
}

TEST(PlantedFaults, AreFoundInConfigs) {
  Rehearsal rehearsal;
  rehearsal.folder().write(
      "bad.yaml", "# Try:  strata data show bad.yaml \\\n#   --lines 2\n" + contents_of("configs/demo.yaml"));
  EXPECT_TRUE(mentions(join_lines(rehearsal.try_config("bad.yaml")), {"text/train.txt", "--lines"}));
}

// The commands from `command` down, and their options, that `page` lacks. An option counts in the row of its
// command, or in a table of that command's options.
Lines missing_from(const std::string& page, const Rehearsal& shell, const std::string& command = "strata") {
  const auto offered = [&](const char* typed) {
    const Outcome outcome = shell.run(fmt::format("strata --complete{} {}", command.substr(6), typed));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return split_lines(outcome.out);
  };
  std::string rows;
  bool is_its_table = false;
  for (const std::string& line : split_lines(page)) {
    is_its_table =
        line.starts_with("| Option of `" + command + "`") || (is_its_table && line.starts_with('|'));
    if (is_its_table || has_match(line, R"(^\| `)" + command + "[ `]")) rows += line + "\n";
  }
  if (rows.empty()) return {command};
  Lines missing;
  for (const std::string& option : offered("-")) {
    if (option != "--help" && !has_match(rows, "[ `[]" + option + R"([ `\]])"))
      missing.push_back(fmt::format("{} {}", command, option));
  }
  for (const std::string& word : offered("''")) {
    if (word.ends_with('=')) continue;  // the table of job keys is generated, and has its own test
    std::ranges::copy(missing_from(page, shell, fmt::format("{} {}", command, word)),
                      std::back_inserter(missing));
  }
  return missing;
}

TEST(Reference, HasEveryCommandAndOption) {
  EXPECT_EQ(missing_from(contents_of("docs/reference.md"), Rehearsal()), Lines{});
}

TEST(PlantedFaults, AreFoundInTheReference) {
  const std::string page =
      replace_all(contents_of("docs/reference.md"), R"(ckpt verify|--top-k|--trace FILE)", "");
  EXPECT_EQ(missing_from(page, Rehearsal()),
            (Lines{"strata generate --top-k", "strata ckpt verify", "strata plan --trace"}));
}

}  // namespace
}  // namespace strata::docs
