// Parameters that lie otherwise in memory than in files.

#include <hdf5.h>

#include <numeric>

#include "engine/checkpoints/saved_model.h"
#include "models/files/weight_reader.h"
#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

using Pieces = Resuming;

// The elements of a parameter are numbered from 0.
void count_up(const Parameter& /*parameter*/, int64_t first, std::span<float> values) {
  std::iota(values.begin(), values.end(), static_cast<float>(first));
}

std::vector<float> all_of(const Parameter& parameter, const ReadParameter& read) {
  std::vector<float> values(parameter.elements());
  read(parameter, 0, values);
  return values;
}

// Makes the blocks' down_proj bands of columns of one table. In each block, it makes gate_proj the second
// half of one matrix and up_proj the first.
void join_parameters(const Model& model) {
  int64_t band = 0;
  for (const ParameterGroup& group : model.groups) {
    for (const ParameterGroup::Member& member : group.members()) {
      auto& piece = const_cast<Piece&>(member.piece);  // NOLINT(cppcoreguidelines-pro-type-const-cast)
      Parameter& parameter = piece.parameter;
      const bool is_gate = parameter.name.ends_with("gate_proj.weight");
      if (parameter.name.ends_with("down_proj.weight")) {
        piece.columns.first = band++ * parameter.shape[1];
        parameter = {"table", {parameter.shape[0], model.layers * parameter.shape[1]}};
      } else if (is_gate || parameter.name.ends_with("up_proj.weight")) {
        piece.rows.first = is_gate ? parameter.shape[0] : 0;
        parameter = {parameter.name.substr(0, parameter.name.find(".mlp")),
                     {2 * parameter.shape[0], parameter.shape[1]}};
      }
    }
  }
}

void save(Engine& engine, const fs::path& folder) {
  fs::create_directory(folder);
  const auto writer = std::make_shared<checkpoint::ShareWriter>(engine.share(), IoEngine::threads);
  std::unique_ptr<OpenFile> file =
      real_file_system().open_to_write(folder / checkpoint::name_of_rank_file(0));
  file->resize(engine.share().file().bytes());
  writer->open(std::move(file));
  engine.take_snapshot(writer);
  engine.finish_updates();
  const checkpoint::Manifest manifest = engine.share().manifest(0, writer->finish());
  writer->close();
  write_file_atomically(folder / checkpoint::kManifestName, checkpoint::encode(manifest));
}

TEST_F(Pieces, OneParameterMayLieInManyGroupsAndInAnyOrder) {
  job.model = {};
  set("model.config: {model_type: llama, vocab_size: 67, hidden_size: 8, intermediate_size: 12, "
      "num_hidden_layers: 9, num_attention_heads: 2}");
  LoneJob lone{job};
  int64_t elements_read = 0;
  const auto counted = [&](const Parameter& parameter, int64_t first, std::span<float> values) {
    elements_read += std::ssize(values);
    count_up(parameter, first, values);
  };
  join_parameters(lone.prepared.start_blank()->model());
  const std::unique_ptr<Engine> engine = lone.prepared.start(InitialWeights{counted});
  EXPECT_EQ(engine->model().parameter_count(), lone.inputs.model().parameter_count());
  EXPECT_EQ(elements_read, lone.inputs.model().parameter_count());

  save(*engine, at("saved"));
  const auto reader = std::make_shared<checkpoint::Reader>(real_file_system(), at("saved"));
  const std::unique_ptr<Engine> restored = lone.prepared.start_blank();
  restored->restore(*reader);
  collect_weights(*restored, lone.ranks.group(), [&](const ReadParameter& read) {
    for (const Parameter& parameter : engine->model().parameters()) {
      EXPECT_EQ(all_of(parameter, read), all_of(parameter, count_up)) << parameter.name;
      EXPECT_EQ(all_of(parameter, weights_in(reader)), all_of(parameter, count_up)) << parameter.name;
    }
  });
}

TEST_F(Pieces, FilesMayHaveAnotherShape) {
  Parameter kernel = {.name = "conv1d.weight", .shape = {5, 4}, .file_shape = {5, 1, 4}};
  write_tensors(at(kWeightsName), {kernel}, DType::f32, count_up);
  EXPECT_EQ(open_weight_file(at(kWeightsName)).tensors.at(0).shape, kernel.file_shape);
  Reporter silent;
  const WeightReader reader(folder.path(), {kernel}, {}, silent);
  EXPECT_EQ(all_of(kernel, std::bind_front(&WeightReader::read, &reader)), all_of(kernel, count_up));
  kernel.file_shape.clear();
  EXPECT_TRUE(refused([&] { WeightReader(folder.path(), {kernel}, {}, silent); }, {"[5, 1, 4]", "[5, 4]"}));
}

TEST_F(Pieces, CheckpointsAndHdf5HaveThatShape) {
  LoneJob lone{job};
  auto& table = const_cast<Parameter&>(  // NOLINT(cppcoreguidelines-pro-type-const-cast)
      lone.prepared.start_blank()->model().groups.at(0).members().at(0).piece.parameter);
  table.file_shape = {table.shape[0], 2, table.shape[1] / 2};
  save(*lone.prepared.start(InitialWeights{count_up}), at("saved"));
  check_tensors(checkpoint::read_manifest(real_file_system(), at("saved")), {table}, {checkpoint::kWeights},
                "test");

  export_to("out.h5", "saved", ExportRequest::Format::hdf5);
  const hid_t file = H5Fopen(at("out.h5").c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
  const hid_t dataset = H5Dopen2(file, ("weights/" + table.name).c_str(), H5P_DEFAULT),
              space = H5Dget_space(dataset);
  hsize_t sizes[H5S_MAX_RANK] = {};
  EXPECT_EQ(std::vector<int64_t>(sizes, sizes + H5Sget_simple_extent_dims(space, sizes, nullptr)),
            table.file_shape);
  std::vector<float> values(table.elements());
  H5Dread(dataset, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data());
  EXPECT_EQ(values, all_of(table, count_up));
  H5Sclose(space);
  H5Dclose(dataset);
  H5Fclose(file);
}

}  // namespace
}  // namespace strata
