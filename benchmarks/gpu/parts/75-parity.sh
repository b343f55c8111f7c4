# shellcheck shell=bash disable=SC2034,SC2154
# Ten steps of eight tiny models, and their decoding, against transformers.
filter='Families*Gpu*'
((!rehearses)) || filter='Families*Fp32*Emulated_qwen3'
gpu_tests 8 parity_test "$filter"
