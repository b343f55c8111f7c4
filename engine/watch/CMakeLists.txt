strata_library(watch SOURCES dashboards.cpp event_file.cpp prometheus.cpp PUBLIC strata_core)
strata_protobuf(strata_watch event)
