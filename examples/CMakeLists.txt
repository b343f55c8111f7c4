if(TARGET strata_engine)
add_executable(train_example train.cpp)
target_link_libraries(train_example PRIVATE strata_engine)
endif()
