find_package(Threads REQUIRED)

strata_library(checkpoint
  SOURCES
    block_source.cpp folder.cpp index.cpp level_writer.cpp levels.cpp manifest.cpp manifest_encoding.cpp
    reader.cpp remote_copies.cpp saver.cpp search.cpp share.cpp tidy.cpp together.cpp transfers.cpp
  PUBLIC strata_io
  PRIVATE Threads::Threads)
strata_protobuf(strata_checkpoint manifest)
