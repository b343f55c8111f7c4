# scripts/fuzz links these with libFuzzer. Any other build replays their seeds, as tests.
function(strata_fuzzer name seed)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_fuzzer ${name}_fuzzer.cpp ${ARG_SOURCES})
  target_link_libraries(${name}_fuzzer PRIVATE ${ARG_LIBRARIES})
  if(STRATA_SANITIZERS MATCHES fuzzer)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    target_sources(${name}_fuzzer PRIVATE replay.cpp)
    target_compile_options(${name}_fuzzer PRIVATE -O0)
    add_test(NAME ${name}_fuzzer COMMAND ${name}_fuzzer ${PROJECT_SOURCE_DIR}/${seed})
  endif()
endfunction()

strata_fuzzer(manifest tests/engine/checkpoints/format-1/step-00000003/manifest.pb
  SOURCES ../checkpoint/forgetful_file_system.cpp LIBRARIES strata_checkpoint)
strata_fuzzer(safetensors tests/references/quantized/nf4_single_gpt2/model/model.safetensors
  LIBRARIES strata_model_files)
strata_fuzzer(rows tests/data/files/chat.jsonl LIBRARIES strata_data)
strata_fuzzer(run_point tests/fuzz/run_point.txt LIBRARIES strata_job)
strata_fuzzer(template tests/data/templates/thinking.jinja LIBRARIES strata_data)
strata_fuzzer(token_index tests/data/files/megatron.idx LIBRARIES strata_data)
strata_fuzzer(tokenizer tests/data/tokenizers/llama3.json LIBRARIES strata_data)
