find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(simdjson REQUIRED)
pkg_check_modules(data_libraries REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8 libutf8proc libxxhash)

strata_library(data
  SOURCES
    dataset.cpp hash.cpp sampler.cpp token_cache.cpp tokenize_files.cpp workers.cpp
    readers/file_list.cpp readers/format.cpp readers/jsonl_reader.cpp readers/reader.cpp
    readers/text_reader.cpp readers/text_stream.cpp
    tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/bpe_tokenizer.cpp tokenizer/bytes_tokenizer.cpp
    tokenizer/companions.cpp tokenizer/normalizer.cpp tokenizer/pattern.cpp tokenizer/pre_tokenizer.cpp
    tokenizer/section.cpp tokenizer/tokenizer_file.cpp tokenizer/unicode.cpp tokenizer/vocabulary.cpp
  PUBLIC strata_core
  PRIVATE PkgConfig::data_libraries simdjson::simdjson Threads::Threads)
