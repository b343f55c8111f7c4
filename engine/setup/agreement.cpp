#include "engine/setup/agreement.h"

#include <chrono>
#include <random>
#include <thread>

#include "core/file.h"
#include "core/hash.h"
#include "core/installation.h"
#include "core/text.h"
#include "job/keys.h"

namespace strata::engine {
namespace {

constexpr size_t kShownDigits = 16;

std::string digest_of_program() {
  const std::filesystem::path path = own_binary();
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path));
  return digest_file(File::open(path), bytes, 1, [](int64_t /*done*/) {}).substr(0, kShownDigits);
}

// A network file system may take a moment to show another host's file.
bool appears(const std::filesystem::path& path) {
  for (int attempt = 0; attempt < 30; ++attempt) {
    if (path_exists(path)) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  return false;
}

}  // namespace

void agree_on_job(Ranks& ranks, const Job& job) {
  if (ranks.size() == 1) return;
  ranks.expect_same("the build of Strata", "checksum " + ranks.together(digest_of_program),
                    "Install the same program on every host.");
  std::string keys;
  for (const job::JobKey& key : job::job_keys()) {
    if (key.name != "threads" && key.section() != "memory")
      keys += fmt::format("{}: {}\n", key.name, key.text_in(job));
  }
  ranks.expect_same("the job", keys, "Give every rank the same job file, overrides and working directory.");
}

void agree_on_model(Ranks& ranks, const Model& model) {
  ranks.expect_same("the model's config", model.config.dump(1), "Copy the same model to every host.");
}

std::string short_digest(std::string_view bytes) {
  return digest(bytes).substr(0, kShownDigits);
}

std::string sample_digest(const Model& model, const InitialWeights& weights) {
  std::string bytes;
  for (const models::Parameter& parameter : model.base_parameters()) {
    // What is stored transposed can be read only in whole rows.
    std::vector<float> values(parameter.stored_transposed ? parameter.row_length()
                                                          : std::min<int64_t>(parameter.elements(), 256));
    weights.read(parameter, 0, values);
    bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }
  return short_digest(bytes);
}

void agree_on_weights(Ranks& ranks, const Model& model, const InitialWeights& weights) {
  if (ranks.size() == 1) return;
  ranks.expect_same("the model's weights",
                    "checksum " + ranks.together([&] { return sample_digest(model, weights); }),
                    "Copy the same model to every host.");
}

void agree_on_data(Ranks& ranks, std::string_view key, const Samples& samples) {
  ranks.expect_same(
      key, fmt::format("{} tokens, checksum {}", samples.token_count(), short_digest(samples.fingerprint())),
      "Copy the same data and tokenizer to every host.");
}

void agree_on_folder(Ranks& ranks, const Job& job) {
  if (ranks.size() == 1) return;
  const std::filesystem::path sign =
      job.output / fmt::format(".seen-{}", ranks.of_first(std::random_device()()));
  ranks.together([&] {
    if (ranks.is_first()) write_file_atomically(sign, "");
  });
  const std::vector<int> seen = ranks.share(appears(sign) ? 1 : 0);
  std::error_code ignored;
  if (ranks.is_first()) std::filesystem::remove(sign, ignored);
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (seen[rank] == 1) continue;
    throw Shared<InputError>(
        "{} is {}, but {} does not see the folder that {} made there. Use a file system that all hosts "
        "share.",
        job.locate("output"), quote(job.output.string()), ranks.describe(rank), ranks.describe(0));
  }
}

}  // namespace strata::engine
