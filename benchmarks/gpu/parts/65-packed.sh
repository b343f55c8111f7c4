# shellcheck shell=bash disable=SC2034,SC2154
# Uneven documents, packed. Strata's attention must repeat its bits, with recomputation too, and the fastest must
# track it.
shortest=2
((rehearses)) || sequences=16
train qwen2.5-1.5b train.steps=4 deterministic=true offload.recompute=selective
own=("$losses" "$norms")
mapfile -t choices < <(settled train.micro_batch parallel.{schedule,wave})
train qwen2.5-1.5b train.steps=4 deterministic=true offload.recompute=full "${choices[@]}"
[[ $losses == "${own[0]}" && $norms == "${own[1]}" ]] || fail "two runs with deterministic: true differ"
train qwen2.5-1.5b train.steps=4
[[ $(fact attention) != *"Strata's"* ]] || { figure "the same bits; cuDNN takes no packed documents here" && exit 0; }
figure "against $(fact attention)"
expect_near losses 1000 "$losses" "${own[0]}"
expect_near "gradient norms" 10000 "$norms" "${own[1]}"
