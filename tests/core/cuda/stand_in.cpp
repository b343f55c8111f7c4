// The entry point of a plug-in from before this version.
extern "C" const void* strata_cuda_plugin_0() {
  return nullptr;
}
