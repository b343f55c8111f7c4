# shellcheck shell=bash disable=SC2034,SC2154
# The communicators' suite, on one rank.
needs_gpu
gpu_tests 1 nccl_test '*Gpu*'
