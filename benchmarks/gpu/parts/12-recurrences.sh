# shellcheck shell=bash disable=SC2034,SC2154
# Times the gated delta rule and the convolution at training sizes, and compares the delta rule's two implementations.
needs_gpu
bundled bin/cuda_recurrences delta-long delta-mixed conv-mixed | tee "$work/recurrences" ||
  fail "the delta rule's implementations disagree, or a kernel failed"

both='forward +([0-9.]+) ms +([0-9.]+) copies +backward +([0-9.]+) ms +([0-9.]+) copies'
while IFS= read -r line; do
  [[ $line =~ ^([a-z-]+)\ +$both ]] || continue
  figure "${BASH_REMATCH[1]}: ${BASH_REMATCH[2]} ms forward and ${BASH_REMATCH[4]} ms backward," \
    "${BASH_REMATCH[3]} and ${BASH_REMATCH[5]} times a copy of the operands"
done <"$work/recurrences"
