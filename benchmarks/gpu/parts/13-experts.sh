# shellcheck shell=bash disable=SC2034,SC2154
# Times a layer of experts beside cuBLAS's dense products, and compares the grouped products' implementations.
needs_gpu
bundled bin/cuda_experts qwen deepseek gpt-oss mixtral | tee "$work/experts" ||
  fail "the grouped products' implementations disagree, or a kernel failed"

while IFS= read -r line; do
  [[ $line =~ ^([a-z-]+)\ +layer\ +([0-9.]+)\ ms\ +([0-9.]+)\ times ]] || continue
  figure "${BASH_REMATCH[1]}: ${BASH_REMATCH[2]} ms in both directions, ${BASH_REMATCH[3]} times the dense products"
done <"$work/experts"
