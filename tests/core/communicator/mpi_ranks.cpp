// communicator_test cpu|emulated [FAULT TIMEOUT] runs the suite, or plants a fault, under mpirun.

#include <gtest/gtest.h>

#include <cstdio>
#include <span>

#include "core/cpu/cpu_device.h"
#include "core/cuda/plugin_loader.h"
#include "core/error.h"
#include "core/mpi/world.h"
#include "tests/core/communicator/faults.h"
#include "tests/core/communicator/ranks.h"

namespace strata {
namespace {

// GoogleTest passes nothing to a test.
World* world = nullptr;
bool emulated = false;

TEST(World, KnowsTheRanksOfItsHost) {
  EXPECT_EQ(world->local_rank(), world->ranks().rank());
}

TEST(World, RefusesTasksThatSlurmStartedApart) {
  try {
    open_world({.by_launcher = false, .slurm_tasks = 4}, {});
    ADD_FAILURE() << "It was opened.";
  } catch (const InputError& error) {
    EXPECT_NE(std::string_view(error.what()).find("srun --mpi=pmix"), std::string_view::npos);
  }
}

TEST(World, NamesRanksInRuns) {
  EXPECT_EQ(format_ranks({3, 3}), "rank 3");
  EXPECT_EQ(format_ranks({8, 0, 2, 1, 10, 11}), "ranks 0-2, 8, 10-11");
}

// As a program should, it reports an error and ends all ranks before any stream is destroyed.
void run_fault(std::string_view name, double timeout_seconds) {
  // The slow part comes first, so that the ranks leave MPI's start-up together.
  const auto device = emulated ? open_cuda_device({.emulated = true}) : open_cpu_device({.threads = 1});
  const auto world = open_world(Launch::from_process(), {.timeout_seconds = timeout_seconds});
  const auto arena = device->allocate(Tier::device, 4096);
  std::unique_ptr<Communicator> communicator;
  const auto stream = device->create_stream(StreamKind::compute);
  try {
    const Tensor memory = Tensor::vector(arena->bytes().data(), DType::f32, 1024);
    stream->launch(ops::Zero{memory});
    stream->synchronize();
    communicator = open_communicator(*device, world->ranks().split(0, 0));
    plant_fault(name, *device, world->ranks(), *communicator, *stream, memory);
    world->ranks().barrier();
  } catch (const Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    world->abort(1);
  }
}

}  // namespace

std::vector<std::string> back_end_names() {
  return {emulated ? "Emulated" : "Cpu"};
}

std::unique_ptr<Device> open_device_under_test() {
  if (emulated) return open_cuda_device({.emulated = true});
  return open_cpu_device({.threads = 1, .disturbance_seed = world->ranks().rank() + 1});
}

RankGroup& ranks_under_test() {
  return world->ranks();
}

}  // namespace strata

int main(int argc, char** argv) {
  using namespace strata;
  emulated = argc > 1 && std::string_view(argv[1]) == "emulated";
  testing::InitGoogleTest(&argc, argv);
  if (argc == 4) {
    run_fault(argv[2], std::stod(argv[3]));
    return 0;
  }
  // Pieces are small, and end in the middle of an element.
  const auto opened = open_world(Launch::from_process(), {.timeout_seconds = 120, .piece_bytes = 50001});
  world = opened.get();
  return RUN_ALL_TESTS();
}
