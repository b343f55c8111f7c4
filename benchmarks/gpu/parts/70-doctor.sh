# shellcheck shell=bash disable=SC2034,SC2154
# Without a driver, the doctor is content with the CPU.
kind=cuda
((!rehearses)) || kind=cpu
bundled bin/strata doctor | tee "$work/doctor" || fail "the doctor found a fault"
[[ $(<"$work/doctor") != *'tiled attention'* ]] || fail "a fallback to tiled attention"
[[ $(<"$work/doctor") =~ [0-9]+\ of\ [0-9]+\ checks\ pass\ on\ $kind ]] || fail "the doctor found no GPU"
figure "${BASH_REMATCH[0]}"
