# Compiler settings, and the functions that declare Strata's libraries and tests.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/strata)

# A target's sources share their anonymous namespace, so a name in it must be unique within the target.
set(CMAKE_UNITY_BUILD ${STRATA_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# No implicit fused multiply-adds: results must not depend on what the optimiser chose to contract.
set(strata_options -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
if(STRATA_UNITY)
  # GCC takes a source that another includes for a header.
  list(APPEND strata_options $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endif()
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  list(APPEND strata_options -O2)
endif()
if(STRATA_WARNINGS_AS_ERRORS)
  list(APPEND strata_options -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${strata_options}>")
if(STRATA_SANITIZERS)
  set(is_sanitized "$<AND:$<COMPILE_LANGUAGE:CXX>,$<NOT:$<IN_LIST:$<TARGET_PROPERTY:NAME>,${STRATA_UNSANITIZED}>>>")
  add_compile_options("$<${is_sanitized}:-fsanitize=${STRATA_SANITIZERS};-fno-sanitize-recover=all;-O1;-g1>")
  add_link_options(-fsanitize=${STRATA_SANITIZERS})
endif()

# strata_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...]) declares the static library strata_NAME.
function(strata_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(strata_${name} STATIC ${ARG_SOURCES})
  target_include_directories(strata_${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(strata_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# strata_sources(VARIABLE FOLDER...) lists the C++ sources that lie directly in these folders.
function(strata_sources variable)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# strata_protobuf(TARGET NAME) compiles NAME.proto into TARGET, which includes it as <NAME.pb.h>. The code is made while
# configuring, so that the linter finds the header in a tree that was never built.
function(strata_protobuf target name)
  find_package(Protobuf REQUIRED)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name}.proto)
  if(${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto IS_NEWER_THAN ${generated}/${name}.pb.cc)
    file(MAKE_DIRECTORY ${generated})
    execute_process(COMMAND ${Protobuf_PROTOC_EXECUTABLE} --cpp_out=${generated} ${name}.proto
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
  endif()
  target_sources(${target} PRIVATE ${generated}/${name}.pb.cc)
  target_include_directories(${target} SYSTEM PRIVATE ${generated})
  target_link_libraries(${target} PRIVATE protobuf::libprotobuf-lite)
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
