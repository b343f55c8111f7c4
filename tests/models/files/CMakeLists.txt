find_package(Threads REQUIRED)

strata_test(model_files
  SOURCES hub_test.cpp loopback_server.cpp weights_test.cpp
  LIBRARIES strata_model_files Threads::Threads)
