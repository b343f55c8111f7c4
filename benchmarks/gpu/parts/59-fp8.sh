# shellcheck shell=bash disable=SC2034,SC2154
# FP8 beside bf16: at 7B where that fits, with the optimizer's state on the host if the planner puts it there.
((rehearses)) || [[ $capability =~ ^(8\.9|9\.|[1-9][0-9]\.) ]] || skip "needs compute capability 8.9"
common=(train.steps=3 train.global_batch=8 train.precision=fp8 deterministic=true train.micro_batch=2 parallel.schedule=1f1b)
train qwen2.5-0.5b "${common[@]}" offload.recompute=none
expected="$losses $norms"
train qwen2.5-0.5b "${common[@]}" offload.recompute=full
[[ "$losses $norms" == "$expected" ]] || fail "recomputation changes the bits"

model=qwen2.5-1.5b
((gpu_mebibytes < 70000 || host_gibibytes < 64)) || model=qwen2.5-7b
train $model train.steps=4 optimizer.state=bf16
plain_speed=$speed
train $model train.steps=4 optimizer.state=bf16 train.precision=fp8
figure "$model: $speed tokens/s in fp8, $plain_speed in bf16"
[[ $model != *7b ]] || target "FP8's speed over bf16's, at 7B" $((100 * speed / plain_speed)) at-least 125
