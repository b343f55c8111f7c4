# shellcheck shell=bash disable=SC2034,SC2154
# Every kernel against double precision, and pinned memory with direct disk I/O and the host's update.
needs_gpu
gpu_tests 8 cuda_gpu_test '-Large*'
