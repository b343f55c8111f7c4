#!/usr/bin/env bash
# Trains on four nodes of eight GPUs. Submit it with: sbatch examples/slurm.sh JOB.yaml [KEY=VALUE...]
#SBATCH --job-name=strata
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
set -euo pipefail

# Without --mpi=pmix, each task may become a job of its own, which Strata refuses. Where Slurm has no PMIx
# (see srun --mpi=list), start it with `mpirun --bind-to none` instead. State is sharded within each node, so
# only gradient shards cross the network. The run folder must be on a file system that all nodes share.
srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  strata train "$1" parallel.zero=3 parallel.shard_group="$SLURM_NTASKS_PER_NODE" "${@:2}"
