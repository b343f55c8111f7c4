#include <hdf5.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

using Tools = Resuming;

TEST_F(Tools, ExportTheModelThatTheRunDoesWithoutItsSource) {
  fs::copy("tests/references/gpt2/model", at("source"));
  folder.write("source/generation_config.json", "{\"top_k\": 3}");
  start("run", fmt::format("model.from: '{}', export.dtype: bf16", at("source").string()));
  fs::remove_all(at("source"));
  export_to("deep/out", "run");
  ASSERT_EQ(files.list(at("deep/out")), files.list(at("run/model")));
  for (const std::string& name : files.list(at("deep/out")))
    EXPECT_EQ(contents_of(at("deep/out") / name), contents_of(at("run/model") / name)) << name;
  EXPECT_TRUE(refused([&] { export_to("deep/out", "run"); }, {"exists already"}));

  fs::resize_file(saved("run", 10) / "rank-00000.bin", 4096);
  EXPECT_TRUE(refused([&] { export_to("deep/bad", "run"); }, {"rank-00000.bin"}));
  EXPECT_EQ(files.list(at("deep")), std::vector<std::string>{"out"});
}

// After one step the moments are (1 - beta) times the gradient and its square.
TEST_F(Tools, ExportAllStateToHdf5) {
  const Start trained = start("run", "train.steps: 1, optimizer: {clip_norm: 0, schedule: constant}");
  export_to("out.h5", "run", ExportRequest::Format::hdf5);
  const hid_t file = H5Fopen(at("out.h5").c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
  const auto read = [&](const std::string& name) {
    const hid_t dataset = H5Dopen2(file, name.c_str(), H5P_DEFAULT), space = H5Dget_space(dataset);
    std::vector<float> values(H5Sget_simple_extent_npoints(space));
    H5Dread(dataset, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data());
    H5Sclose(space);
    H5Dclose(dataset);
    return values;
  };
  double squares = 0;
  for (const auto& [name, weights] : trained.weights) {
    EXPECT_EQ(read("weights/" + name), weights) << name;
    const std::vector<float> first = read("first_moment/" + name), second = read("second_moment/" + name);
    for (size_t i = 0; i < weights.size(); ++i) {
      const double gradient = first.at(i) / 0.1;
      ASSERT_NEAR(second.at(i), 0.05 * gradient * gradient, 1e-5 * second[i] + 1e-30) << name;
      squares += gradient * gradient;
    }
  }
  H5Fclose(file);
  EXPECT_NEAR(std::sqrt(squares), trained.steps.at(0).grad_norm, 1e-5 * std::sqrt(squares));
}

// The first update is from unrounded moments, so only what is kept of those differs.
TEST_F(Tools, Read8BitMomentsAsTheirValues) {
  set("train.steps: 1");
  start("wide");
  start("narrow", "optimizer.state: int8");
  const Inspection wide = inspect_checkpoint(at("wide")), narrow = inspect_checkpoint(at("narrow"));
  EXPECT_EQ(wide.manifest.format, 2);
  EXPECT_EQ(narrow.manifest.format, 3);
  EXPECT_LT(narrow.manifest.files[0].bytes(), wide.manifest.files[0].bytes() * 3 / 4);
  std::map<std::string, double> largest;
  for (size_t i = 0; i < wide.statistics.size(); ++i) {
    double& of_kind = largest[wide.manifest.tensors[i].kind];
    of_kind = std::max({of_kind, -double{wide.statistics[i].least}, double{wide.statistics[i].greatest}});
  }
  const Comparison comparison = compare_checkpoints(at("wide"), at("narrow"));
  EXPECT_GT(comparison.tensors.size(), 10);
  for (const Comparison::Tensor& tensor : comparison.tensors) {
    EXPECT_TRUE(tensor.kind != "weights" && tensor.name.find(".ln_") == std::string::npos) << tensor.name;
    EXPECT_LE(tensor.greatest, 0.45 / 64 * 1.001 * largest.at(tensor.kind)) << tensor.name;
  }
}

TEST_F(Tools, InspectGivesTheStatisticsOfTheExportedWeights) {
  const TemporaryFolder model;
  job = poisoned_job(model, {7, 8});
  const Start trained = start("run");
  const Inspection inspection = inspect_checkpoint(at("run"));
  ASSERT_EQ(inspection.statistics.size(), 3 * trained.weights.size());
  int64_t non_finite = 0;
  for (size_t i = 0; i < inspection.statistics.size(); ++i) {
    const Inspection::Statistics& got = inspection.statistics[i];
    non_finite += got.non_finite;
    if (inspection.manifest.tensors[i].kind != checkpoint::kWeights) continue;
    std::vector<float> values = trained.weights.at(inspection.manifest.tensors[i].name);
    std::erase_if(values, [](float value) { return std::isnan(value); });
    const auto count = static_cast<double>(values.size());
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
    double squares = 0;
    for (const float value : values) squares += (value - mean) * (value - mean);
    EXPECT_EQ(got.least, *std::min_element(values.begin(), values.end()));
    EXPECT_EQ(got.greatest, *std::max_element(values.begin(), values.end()));
    EXPECT_NEAR(got.mean, mean, 1e-9);
    EXPECT_NEAR(got.deviation, std::sqrt(squares / count), 1e-9);
  }
  EXPECT_EQ(non_finite, 1);
}

TEST_F(Tools, DiffCountsWhatTheExportedWeightsDifferIn) {
  const Start a = start("a"), b = start("b", "optimizer.weight_decay: 0");
  const Comparison result = compare_checkpoints(at("a"), at("b"));
  EXPECT_FALSE(result.is_same());
  EXPECT_TRUE(result.progress.empty());
  EXPECT_EQ(result.settings.at(1).name, "optimizer.weight_decay");
  const Comparison::Tensor& first = result.tensors.at(0);
  const std::vector<float>&ours = a.weights.at(first.name), &theirs = b.weights.at(first.name);
  Comparison::Tensor expected;
  for (size_t i = 0; i < ours.size(); ++i) {
    expected.elements += ours[i] != theirs[i] ? 1 : 0;
    expected.greatest = std::max(expected.greatest, std::abs(double{ours[i]} - theirs[i]));
  }
  EXPECT_EQ(first.elements, expected.elements);
  EXPECT_EQ(first.greatest, expected.greatest);
}

TEST_F(Tools, EvalTakesACheckpoint) {
  const Start trained = start("run", "checkpoint.every: 5, train.eval_every: 5");
  Reporter reporter;
  const auto loss = [&](const char* key, const fs::path& path) {
    return evaluate(with(job, fmt::format("{}: '{}'", key, path.string())), environment(), reporter).loss;
  };
  EXPECT_EQ(loss("model.from", saved("run", 5)), trained.evaluations.at(5).loss);
  EXPECT_EQ(loss("checkpoint.resume", saved("run", 5)), trained.evaluations.at(5).loss);
  EXPECT_EQ(loss("model.from", at("run")), trained.evaluations.at(10).loss);
}

}  // namespace
}  // namespace strata
