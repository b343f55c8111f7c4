# shellcheck shell=bash disable=SC2034,SC2154
# Two to four ranks of real NCCL on the one card. They take turns on it, so this shows results and hangs, not speed.
back_end=gpu layouts='*EveryLayout*/Core*:*EveryTransport*/Core*'
((!rehearses)) || back_end=emulated layouts='*EveryLayout*/CoreZero3'
# A failure ends all ranks, since the others would wait for the one that had it.
on_ranks 4 bin/ranks_test $back_end --gtest_color=no --gtest_break_on_failure --gtest_filter="$layouts" \
  >"$work/ranks" 2>&1
count_tests $? "$work/ranks"
[[ ! $(<"$work/ranks") =~ NCCL\ version\ [0-9.]+ ]] || figure "${BASH_REMATCH[0]}"
