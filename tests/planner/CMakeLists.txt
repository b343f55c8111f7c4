strata_test(planner
  SOURCES cluster_file_test.cpp expert_order_test.cpp experts_test.cpp layout_test.cpp overlap_test.cpp replan_test.cpp
          search_test.cpp simulator_test.cpp
  LIBRARIES strata_plan_command)
strata_test(plan_bounds SOURCES bounds_test.cpp LIBRARIES strata_plan_command)

strata_test(plan_command SOURCES command_test.cpp ../launcher/process.cpp LIBRARIES strata_plan_command)
target_compile_definitions(plan_command_test PRIVATE STRATA_PROGRAMS="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
add_dependencies(plan_command_test strata)
