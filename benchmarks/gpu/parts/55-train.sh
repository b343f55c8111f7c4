# shellcheck shell=bash disable=SC2034,SC2154
# The benchmark. A token costs 6 FLOP for each of the 1,543,569,408 weights in a matrix product, and
# 6 * layers * width * length in causal attention.
rm -f "$work/speed"
benchmark
flops=$((speed * (6 * 1543569408 + 6 * 28 * 1536 * length)))
figure "$speed tokens/s, $((flops / 10 ** 12)) TFLOP/s"
figure "$(fact attention)"
times=$(fact 'step time') && figure "a step is $times"
case $gpu in # NVIDIA's dense bf16 rates
  *'H100 80GB HBM3'* | *' H200')
    target "Qwen2.5-1.5B's share of 989 TFLOP/s" $((flops / 989 / 10 ** 10)) at-least 62
    ;;
  *A100*) figure "$((flops / 312 / 10 ** 10))% of 312 TFLOP/s" ;;
esac
