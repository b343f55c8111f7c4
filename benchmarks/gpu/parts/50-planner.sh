# shellcheck shell=bash disable=SC2034,SC2154
# The planner's prediction beside the measurement, for three plans of Qwen2.5-0.5B.
keys=(train.steps=5)
# The planner simulates neither an emulated GPU nor a job as small as the rehearsal's.
if ((rehearses)); then
  config=$(<benchmarks/gpu/rehearsal.json)
  echo "${config/: 48,/: 8192,}" >"$work/wider.json"
  keys=(train.steps=3 device=cpu train.precision=fp32 model.config="$work/wider.json") length=128 sequences=24
fi
for plan in offload.recompute=auto offload.recompute=full offload.optimizer=host; do
  train qwen2.5-0.5b "${keys[@]}" $plan
  times=$(fact 'step time') || fail "$plan: no step time was predicted"
  figure "$plan: $times"
done
