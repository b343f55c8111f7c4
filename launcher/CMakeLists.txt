find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

strata_sources(sources report)
strata_library(launcher
  SOURCES ${sources} console.cpp data_view.cpp import_deepspeed.cpp job_file.cpp terminal_text.cpp
          launch/host_pool.cpp launch/hosts.cpp launch/shared_storage.cpp
  PUBLIC strata_run_folder
  PRIVATE strata_checkpoint PkgConfig::utf8proc)

strata_sources(sources plan)
strata_library(plan_command SOURCES ${sources} PUBLIC strata_engine strata_launcher)

# All of Strata, of which only the functions of include/strata can be seen from outside.
strata_sources(sources commands)
add_library(strata_shared SHARED
  ${sources} command_line.cpp library.cpp on_ranks.cpp run_command.cpp stop_signals.cpp watchdog.cpp
  launch/child.cpp launch/host_probes.cpp launch/mpirun.cpp launch/supervisor.cpp)
add_library(Strata::strata ALIAS strata_shared)
target_compile_features(strata_shared PUBLIC cxx_std_20)
target_include_directories(strata_shared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(strata_shared PRIVATE strata_plan_command strata_mpi CLI11::CLI11)
target_link_options(strata_shared PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(strata_shared PROPERTIES
  OUTPUT_NAME strata EXPORT_NAME strata CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

add_executable(strata main.cpp)
target_link_libraries(strata PRIVATE Strata::strata)

# CLI11 is slow to optimise, and runs once.
set_source_files_properties(command_line.cpp PROPERTIES
  COMPILE_OPTIONS -O0
  COMPILE_DEFINITIONS STRATA_VERSION="${PROJECT_VERSION}")

# `strata_plugins` builds those that this machine can. The emulated one is declared later, with the tests.
add_custom_target(strata_plugins)
function(strata_collect_plugins)
  foreach(plugin strata_cuda strata_cuda_emulated)
    if(TARGET ${plugin})
      add_dependencies(strata_plugins ${plugin})
    endif()
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL strata_collect_plugins)
