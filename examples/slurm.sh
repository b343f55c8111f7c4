#!/usr/bin/env bash
# Trains on four nodes of eight GPUs. Submit it with: sbatch examples/slurm.sh JOB.yaml [KEY=VALUE...]
# It joins the queue again until the run is over: after a time limit, pre-emption or a failure.
#SBATCH --job-name=strata
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

most_failures=3     # in a row, after which the job is given up
steady_seconds=1800 # a failure after this long is the first of a new row, if the run has got further
failures=slurm-$SLURM_JOB_ID.failures
log=$(mktemp)
trap 'rm -f "$log"' EXIT

# Five minutes before the time limit, Slurm sends this script USR1, and the job then saves and stops. TERM comes
# when the allocation ends, and the script stays to see what becomes of the job.
is_out_of_time=0
step=
trap 'is_out_of_time=1; kill -USR1 "$step" 2>/dev/null || true' USR1
trap : TERM

exec 3> >(trap '' TERM USR1 && exec tee "$log")
copier=$!

# Without --mpi=pmix, each task may become a job of its own, which Strata refuses. Where Slurm has no PMIx
# (see srun --mpi=list), start it with `mpirun --bind-to none` instead. The run folder must be on a file system
# that all nodes share. Do not add --gpus-per-task or --gpu-bind: NCCL needs each task to see all GPUs of its node.
srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" strata train "$@" >&3 &
step=$!
exec 3>&-
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?
wait "$copier" || true

end() {
  rm -f "$failures"
  exit "$status"
}

# The run is over, or its input is bad.
if ((status == 0 || status == 2)); then end; fi

# The job was cancelled, or Slurm requeues it itself.
case $(squeue --noheader --jobs="$SLURM_JOB_ID" --format='%T %r' 2>/dev/null || true) in
*TimeLimit) is_out_of_time=1 ;;
COMPLETING* | CANCELLED* | PENDING*) end ;;
esac

# A stop that the user asked for is final. Pre-emption sends the ranks SIGTERM.
stop=$(grep '^stopped ' "$log" || true)
case $stop in
*'STOP file'* | *train.stop_after*) end ;;
*SIGUSR1* | *SIGINT*) ((is_out_of_time)) || end ;;
esac

# Each line of the file is a failure, as the furthest step that had been saved by then.
saved=$(sed -n 's/^saved  *step \([0-9]*\).*/\1/p' "$log" | tail -n 1)
saved_before=$(tail -n 1 "$failures" 2>/dev/null || true)
if [[ -n $stop ]] || ((status == 75 || (SECONDS >= steady_seconds && saved > saved_before))); then rm -f "$failures"; fi
if [[ -z $stop ]] && ((status != 75)); then
  echo $((saved > saved_before ? saved : saved_before)) >>"$failures"
  if (($(wc -l <"$failures") >= most_failures)); then
    echo "The job has failed $most_failures times in a row, and is not requeued." >&2
    end
  fi
fi
scontrol requeue "$SLURM_JOB_ID"
exit "$status"
