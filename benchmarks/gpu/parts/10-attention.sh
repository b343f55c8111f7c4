# shellcheck shell=bash disable=SC2034,SC2154
# Times the attentions at training sizes, and compares their results.
needs_gpu
bundled bin/cuda_attention | tee "$work/attention" || fail "the attentions disagree, or one failed"

# Microseconds of both directions, at the benchmark's shape.
own=0 cudnn=0
while IFS= read -r line; do
  [[ $line != *'tiled attention'*'('* ]] || fail "a fallback: $line" # it gives a reason unless it was asked for
  [[ $line =~ ^equal\ +forward\ +([0-9.]+)\ ms.*backward\ +([0-9.]+)\ ms ]] || continue
  taken=$((($(millionths "${BASH_REMATCH[1]}") + $(millionths "${BASH_REMATCH[2]}")) / 1000))
  case $line in
    *"without Hopper's"*) figure "$taken us without Hopper's instructions" ;;
    *"TFLOP/s  Strata's"*) own=$taken ;;
    *'TFLOP/s  cuDNN'*) cudnn=$taken cudnn_name=${line##*TFLOP/s  } ;;
  esac
done <"$work/attention"

((own > 0)) || fail "Strata's fused attention did not run"
figure "$own us for Strata's attention"
if ((cudnn == 0)); then
  [[ ! -f lib/strata/libstrata_cudnn.so || $(library_version libcudnn) == no* ]] || fail "a fallback: cuDNN did not run"
  skip "no cuDNN to compare with"
fi
figure "$cudnn us for $cudnn_name"
target "The time of Strata's attention over cuDNN's" $(((100 * own + cudnn - 1) / cudnn)) at-most 150
