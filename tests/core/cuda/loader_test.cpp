#include "core/cuda/plugin_loader.h"
#include "tests/support.h"

namespace strata {
namespace {

class CudaLoader : public testing::Test {
 protected:
  void install(const char* plugin) const {
    std::filesystem::copy_file(plugin, folder.path() / "libstrata_cuda.so");
  }

  testing::AssertionResult says(std::initializer_list<std::string_view> parts, bool emulated = false) const {
    return refused([&] { load_cuda_plugin(emulated, files); }, parts);
  }

  TemporaryFolder folder;
  CudaFiles files{.driver = FOREIGN_PLUGIN,
                  .plugin_folder = folder.path()};  // any library serves as a driver
};

TEST_F(CudaLoader, TellsWhetherThereIsADriver) {
  EXPECT_TRUE(has_nvidia_driver(files));
  files.driver = "libno_such_driver.so.1";
  EXPECT_FALSE(has_nvidia_driver(files));
}

TEST_F(CudaLoader, NamesTheMissingDriverBeforeItTriesThePlugin) {
  install(BROKEN_PLUGIN);
  files.driver = "libno_such_driver.so.1";
  EXPECT_TRUE(says({"No NVIDIA driver", "libno_such_driver.so.1", "device: cpu"}));
}

TEST_F(CudaLoader, NamesTheMissingPlugin) {
  EXPECT_TRUE(says({(folder.path() / "libstrata_cuda.so").string(), "is missing", "CUDA toolkit"}));
}

TEST_F(CudaLoader, NeedsNoDriverToLookForTheEmulatedPlugin) {
  files.driver = "libno_such_driver.so.1";
  EXPECT_TRUE(says({"libstrata_cuda_emulated.so", "build tree"}, true));
}

TEST_F(CudaLoader, NamesTheMissingLibrary) {
  install(BROKEN_PLUGIN);
  EXPECT_TRUE(says({"libcuda_absent_library.so", "LD_LIBRARY_PATH"}));
}

TEST_F(CudaLoader, RefusesAPluginOfAnotherVersion) {
  install(FOREIGN_PLUGIN);
  EXPECT_TRUE(says({"another version"}));
}

TEST_F(CudaLoader, RefusesAFileThatIsNoLibrary) {
  folder.write("libstrata_cuda.so", "not a library");
  EXPECT_TRUE(says({"libstrata_cuda.so", "cannot be loaded"}));
}

TEST_F(CudaLoader, AsksForMoreHardwareQueuesUnlessTheUserHas) {
  constexpr const char* kName = "CUDA_DEVICE_MAX_CONNECTIONS";
  setenv(kName, "1", 1);
  EXPECT_TRUE(says({"is missing"}));
  EXPECT_STREQ(std::getenv(kName), "1");
  unsetenv(kName);
  EXPECT_TRUE(says({"is missing"}));
  EXPECT_STREQ(std::getenv(kName), "32");
}

#ifdef STRATA_HAS_CUDA_PLUGIN
// Past the loader, NVIDIA's own runtime finds no driver.
TEST_F(CudaLoader, LoadsTheRealPluginAndCatchesItsErrors) {
  if (has_nvidia_driver()) GTEST_SKIP() << "This machine has a driver.";
  files.plugin_folder.clear();
  const CudaPlugin& plugin = load_cuda_plugin(false, files);
  EXPECT_TRUE(refused([&] { plugin.open_device({}); }, {"No NVIDIA driver is installed. Install one"}));
}
#endif

}  // namespace
}  // namespace strata
