find_package(CLI11 REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

# yaml-cpp 0.8 moved its target into a namespace.
strata_library(launcher
  SOURCES console.cpp data_view.cpp job_file.cpp terminal_text.cpp yaml.cpp yaml_text.cpp
  PUBLIC strata_job
  PRIVATE $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp> PkgConfig::utf8proc)

add_executable(strata command_line.cpp main.cpp on_ranks.cpp)
target_link_libraries(strata PRIVATE strata_launcher strata_engine strata_mpi CLI11::CLI11)
# CLI11 is slow to optimise, and runs once.
set_source_files_properties(command_line.cpp PROPERTIES
  COMPILE_OPTIONS -O0
  COMPILE_DEFINITIONS STRATA_VERSION="${PROJECT_VERSION}")

# `plugins` builds those that this machine can. The emulated one is declared later, with the tests.
add_custom_target(plugins)
function(strata_collect_plugins)
  foreach(plugin strata_cuda strata_cuda_emulated)
    if(TARGET ${plugin})
      add_dependencies(plugins ${plugin})
    endif()
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL strata_collect_plugins)
