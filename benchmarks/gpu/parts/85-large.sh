# shellcheck shell=bash disable=SC2034,SC2154
# Every kernel at real models' sizes, and past 2^31 elements. Each case takes up to 38 GiB of the GPU.
needs_gpu
((gpu_mebibytes >= 39000)) || skip "needs a GPU of 40 GB"
gpu_tests $((gpu_mebibytes / 39000)) cuda_gpu_test 'Large*'
