# shellcheck shell=bash disable=SC2034,SC2154
# Ten steps of a tiny model of each family, and their decoding, against transformers.
filter='*Families*Gpu*'
((!rehearses)) || filter='Families*Fp32*Emulated_qwen3'
gpu_tests 4 parity_test "$filter"
