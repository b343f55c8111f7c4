# shellcheck shell=bash disable=SC2034,SC2154
# The conformance suite under compute-sanitizer.
needs_gpu
command -v compute-sanitizer || skip "no compute-sanitizer"
gpu_tests 16 cuda_gpu_test 'Full*' compute-sanitizer --error-exitcode 1 --report-api-errors no
