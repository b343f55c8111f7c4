strata_library(planning
  SOURCES cluster_reader.cpp cluster_writer.cpp commands.cpp job_problem.cpp launch_line.cpp measured_cluster.cpp
          output_file.cpp plan_view.cpp planned_run.cpp probes.cpp profile.cpp quantities.cpp tier_choice.cpp
  PUBLIC strata_engine strata_launcher strata_planner)
