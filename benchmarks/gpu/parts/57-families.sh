# shellcheck shell=bash disable=SC2034,SC2154
# Qwen3.5 and Gemma 4 at their real sizes, on uneven documents. Streaming Gemma's per-layer table must change no bit.
shortest=2
((rehearses)) || sequences=16
train qwen3.5-2b train.steps=5
figure "Qwen3.5-2B: $speed tokens/s"
common=(model.lora=true train.steps=4 deterministic=true train.micro_batch=4 parallel.schedule=1f1b)
train gemma4-e2b "${common[@]}" offload.recompute=none
figure "Gemma 4 E2B with LoRA: $speed tokens/s"
expected="$losses $norms"
train gemma4-e2b "${common[@]}" offload.recompute=full offload.parameters=host
[[ "$losses $norms" == "$expected" ]] || fail "offloading and recomputation change the bits"
