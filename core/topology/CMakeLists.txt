pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc>=2.1)

strata_library(topology SOURCES topology.cpp PUBLIC strata_core PRIVATE PkgConfig::hwloc)
