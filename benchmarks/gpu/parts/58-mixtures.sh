# shellcheck shell=bash disable=SC2034,SC2154
# A mixture of 2B parameters, in full. Streaming its experts from the host must change no bit.
((rehearses)) || sequences=16 vocabulary=32768
common=(train.steps=4 deterministic=true train.micro_batch=16 parallel.schedule=1f1b)
train qwen3-moe-2b "${common[@]}" offload.recompute=none
figure "a mixture of 2B: $speed tokens/s"
expected="$losses $norms"
train qwen3-moe-2b "${common[@]}" offload.recompute=full offload.{parameters,gradients,optimizer}=host
figure "streamed: $speed tokens/s"
[[ "$losses $norms" == "$expected" ]] || fail "offloading and recomputation change the bits"
