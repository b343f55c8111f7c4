# shellcheck shell=bash disable=SC2034,SC2154
# The strata command on two such ranks, through planning and start-up, with ZeRO-3 in bf16 against one rank.
((rehearses)) || length=256 sequences=8 vocabulary=49152
keys=(train.steps=4 train.micro_batch=2 deterministic=true memory.device=3GiB)
train smollm2-135m "${keys[@]}"
alone=("$losses" "$norms")
ranks=2 train smollm2-135m "${keys[@]}" parallel.{data=2,zero=3}
expect_near losses 10000 "$losses" "${alone[0]}"
expect_near "gradient norms" 50000 "$norms" "${alone[1]}"
