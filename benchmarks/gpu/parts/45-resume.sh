# shellcheck shell=bash disable=SC2034,SC2154
# A job is killed while it saves every step. It must go on, and end with the bits of a straight run.
((rehearses)) || length=256 sequences=8 vocabulary=49152
job_words smollm2-135m train.steps=12 deterministic=true checkpoint.keep=1
run_job bundled bin/strata train "${words[@]}" output="$work/straight" checkpoint.every=1h

words+=(output="$work/cut" checkpoint.every=1)
LD_LIBRARY_PATH=$libraries HWLOC_PLUGINS_PATH=/nonexistent bin/strata train "${words[@]}" &
pid=$!
until compgen -G "$work/cut/checkpoints/step-0000000[3-9]" || ! has_time || ! kill -0 $pid; do sleep 0.02; done
kill -KILL $pid || fail "the job ended before it could be killed"
wait $pid

run_job bundled bin/strata train "${words[@]}"
[[ $(fact resumed) =~ after\ step\ [0-9]+ ]] || fail "the job did not go on from a checkpoint"
figure "resumed ${BASH_REMATCH[0]}"
bundled bin/strata ckpt diff "$work/cut" "$work/straight" || fail "the state differs from a straight run's"
figure "the same bits"
rm -rf "$work/cut" "$work/straight"
