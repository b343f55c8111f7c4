# shellcheck shell=bash disable=SC2034,SC2154
# The benchmark's time in each kernel.
job_words qwen2.5-1.5b train.steps=4
rm -rf "$work/run"
run_job bundled bin/kernel_times "${words[@]}"
figure "the table is in kernels.log"
