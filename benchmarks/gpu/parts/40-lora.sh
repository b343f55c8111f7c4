# shellcheck shell=bash disable=SC2034,SC2154
# Adapters and frozen tensors against PEFT, then LoRA's speed with all tokens and a quarter of them as targets.
filter='*TunedParity*Gpu*'
((!rehearses)) || filter='*TunedParity*Emulated_lora_gpt2'
gpu_tests 8 parity_test "$filter"
common=(model.lora=true train.steps=3 deterministic=true train.micro_batch=2 parallel.schedule=1f1b)
train qwen2.5-0.5b "${common[@]}" offload.recompute=none
expected="$losses $norms"
train qwen2.5-0.5b "${common[@]}" offload.recompute=full
[[ "$losses $norms" == "$expected" ]] || fail "recomputation changes the bits"
for share in 100 25; do
  target_percent=$share train qwen2.5-1.5b model.lora=true train.steps=4
  figure "$speed tokens/s with $share% targets"
done
train qwen2.5-1.5b model.lora=true model.quantize=nf4 train.steps=4
figure "$speed tokens/s in NF4"
