# Compiler settings, and the functions that declare Strata's libraries and tests.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/strata)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# No implicit fused multiply-adds: results must not depend on what the optimiser chose to contract.
set(strata_options -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
if(STRATA_WARNINGS_AS_ERRORS)
  list(APPEND strata_options -Werror)
endif()
if(STRATA_SANITIZERS)
  list(APPEND strata_options -fsanitize=${STRATA_SANITIZERS} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${STRATA_SANITIZERS})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${strata_options}>")

# strata_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...]) declares the static library strata_NAME.
function(strata_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(strata_${name} STATIC ${ARG_SOURCES})
  target_include_directories(strata_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(strata_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# strata_test(NAME SOURCES ... LIBRARIES ...) declares the GoogleTest program NAME_test. It runs in the
# source root. Test code is not optimised, which halves its build time.
function(strata_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE ${ARG_LIBRARIES} strata_test_support GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()
