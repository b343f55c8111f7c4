# shellcheck shell=bash disable=SC2034,SC2154
# The conformance suite under compute-sanitizer. Of 16 such processes, some could not open an H100.
needs_gpu
command -v compute-sanitizer || skip "no compute-sanitizer"
gpu_tests 4 cuda_gpu_test 'Full*' compute-sanitizer --error-exitcode 1 --report-api-errors no
