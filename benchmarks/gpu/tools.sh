# shellcheck shell=bash disable=SC2034,SC2154  # `run` and the parts share these variables
# What the parts are written with. It needs only bash and coreutils.

readonly part_seconds=300 skipped=77

# Verdicts

figure() { echo "$*" >>"$work/figures"; }
fail() { figure "$*" && exit 1; }
skip() { figure "$*" && exit $skipped; }
needs_gpu() { ((!rehearses)) || skip "needs a real GPU"; }

# target NAME PERCENT at-least|at-most PERCENT. A part that misses one is slow, which is no failure.
target() {
  local verdict=met
  if [[ $3 == at-least && $2 -lt $4 || $3 == at-most && $2 -gt $4 ]]; then
    verdict=MISSED
    touch "$work/missed"
  fi
  echo "| $1 | $2% | ${3/-/ } $4% | $verdict |" >>"$work/targets"
}

# The host

# field NAME FILE prints the first value of a line "NAME: VALUE".
field() {
  local line
  while read -r line; do
    [[ ! $line =~ ^"$1"[[:space:]]*:[[:space:]]*(.*) ]] || { echo "${BASH_REMATCH[1]}" && return; }
  done <"$2"
}

look_at_host() {
  local folder free first=${CUDA_VISIBLE_DEVICES:-0}
  export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=${first%%,*} STRATA_CACHE=$work/cache
  PATH+=:${CUDA_HOME:-/usr/local/cuda}/bin

  # The toolkit comes first, then NVIDIA's wheels that PyTorch installed.
  libraries=$here/lib/system${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  wheels=$(python3 -c 'import nvidia; print(list(nvidia.__path__)[0])' 2>/dev/null) || wheels=/nonexistent
  for folder in "${CUDA_HOME:-/usr/local/cuda}"/lib64 "$wheels"/*/lib; do
    [[ ! -d $folder ]] || libraries+=:$folder
  done

  IFS=, read -r gpu gpu_mebibytes capability driver < <(
    nvidia-smi --id="$CUDA_VISIBLE_DEVICES" --query-gpu=name,memory.total,compute_cap,driver_version \
      --format=csv,noheader,nounits 2>/dev/null
  )
  [[ $gpu_mebibytes =~ ^\ *[0-9]+$ ]] ||
    gpu="No GPU that nvidia-smi describes" gpu_mebibytes=0 capability=unknown driver=unknown
  gpu_mebibytes=$((gpu_mebibytes)) capability=${capability# } driver=${driver# }
  free=$(field MemAvailable /proc/meminfo)
  host_gibibytes=$((${free% kB} >> 20))

  # The benchmark's step, as in job.yaml.
  length=2048 sequences=64 vocabulary=151936
  ((!rehearses)) || length=16 sequences=8 vocabulary=67
}

# Programs

has_time() { ((SECONDS < deadline && SECONDS < run_deadline)); }

# Runs a command until the part's time is up, or the run's.
within() {
  local seconds=$(((deadline < run_deadline ? deadline : run_deadline) - SECONDS)) status=0
  timeout --foreground -k 5 $((seconds > 0 ? seconds : 1)) "$@" || status=$?
  ((status != 124)) || figure "${1##*/} ran out of time"
  return $status
}

# The same, for a program of the bundle. Python never sees these libraries, and they see no plug-in of the host's.
bundled() { LD_LIBRARY_PATH=$libraries HWLOC_PLUGINS_PATH=/nonexistent within "$@"; }

# on_ranks COUNT COMMAND... runs it under the bundle's Open MPI, with all ranks on the one card. NCCL refuses two
# ranks of one host there, so each claims to be a host of its own, and they talk through the loopback interface.
on_ranks() {
  local rank words=()
  for ((rank = 0; rank < $1; rank++)); do words+=(: -np 1 env NCCL_HOSTID="rank$rank" "${@:2}"); done
  OPAL_PKGDATADIR=$here/mpi/help OMPI_MCA_mca_base_param_files=none \
    OMPI_MCA_mca_base_component_path=$here/mpi/openmpi PMIX_MCA_mca_base_component_path=$here/mpi/pmix \
    NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo NCCL_DEBUG=WARN \
    bundled "$here/mpi/mpirun" --allow-run-as-root --oversubscribe --bind-to none --mca plm isolated \
    --mca oob_tcp_if_include lo --mca btl self,vader --mca btl_vader_single_copy_mechanism none "${words[@]:1}"
}

# count_tests STATUS LOG... A test that skips itself, or a filter that finds none, is a failure here.
count_tests() {
  local line passed=0 failed=()
  cat "${@:2}"
  while IFS= read -r line; do
    [[ $line != '[       OK ]'* ]] || passed=$((passed + 1))
    [[ ! $line =~ ^\[\ \ (FAILED|SKIPPED)\ +\]\ ([^ ,]+).*ms\)$ ]] || failed+=("${BASH_REMATCH[2]}")
  done < <(cat "${@:2}")
  figure "$passed tests passed"
  ((${#failed[@]} == 0)) || fail "${#failed[@]} failed or skipped themselves, first ${failed[*]:0:3}"
  (($1 == 0 && passed > 0)) || fail "the tests did not finish"
}

# gpu_tests PROCESSES PROGRAM FILTER [WRAPPER...]: several processes, as the references are CPU work.
gpu_tests() {
  local shard shards=$(($(nproc) < $1 ? $(nproc) : $1)) pids=() logs=() pid status=0
  for ((shard = 0; shard < shards; shard++)); do
    logs+=("$work/shard$shard")
    OMP_NUM_THREADS=2 GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard \
      bundled "${@:4}" "bin/$2" --gtest_filter="$3" >"${logs[-1]}" 2>&1 &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  count_tests $status "${logs[@]}"
}

# Jobs

# random_rows SHORTEST TARGET_PERCENT prints a step's worth of documents, whose last tokens are the targets.
random_rows() {
  local left size ids labels index
  RANDOM=1
  for ((left = sequences * length; left > 0; left -= size)); do
    size=$(($1 + RANDOM % (length - $1 + 1))) ids=()
    while ((${#ids[@]} < size)); do ids+=($(((RANDOM << 15 | RANDOM) % vocabulary))); done
    labels=("${ids[@]}")
    for ((index = 0; index < size * (100 - $2) / 100; index++)); do labels[index]=-100; done
    (IFS=, && echo "{\"input_ids\": [${ids[*]}], \"labels\": [${labels[*]}]}")
  done
}

# job_words MODEL [KEY=VALUE...] sets `words` to the benchmark's job, for a model of benchmarks/models. The variables
# `shortest` and `target_percent` change its data.
job_words() {
  local least=${shortest:-$length} share=${target_percent:-100}
  local rows=$work/rows-$sequences-$length-$vocabulary-$least-$share.jsonl
  [[ -f $rows ]] || random_rows "$least" "$share" >"$rows"
  words=(benchmarks/gpu/job.yaml model.config="benchmarks/models/$1.json")
  ((!rehearses)) || words+=(model.config=benchmarks/gpu/rehearsal.json device=cuda-emulated)
  words+=(data.train="$rows" data.sequence_length="$length" train.global_batch="$sequences" output="$work/run")
  words+=("${@:2}" "${overrides[@]}")
}

# Fails the part if the last job fell back. Every notice counts as that, except those that cost no speed here.
expect_no_fallback() {
  local line harmless='so offloading uses direct I/O|Storage is falling behind|Another plan would|A straggler'
  while IFS= read -r line; do
    # The scheduler's choice of CPUs costs speed, but the results are still worth checking.
    [[ $line != *'another NUMA node'* ]] || { figure "on CPUs far from the GPU" && continue; }
    [[ $line =~ $harmless || ! $line =~ ^notice\ +(.*) ]] || fail "a fallback: ${BASH_REMATCH[1]}"
    [[ $line != attention*'tiled attention'* ]] || fail "a fallback: $line"
  done <"$work/job.log"
}

# run_job COMMAND... runs it as a job that must succeed at full speed.
run_job() {
  echo "== $*"
  "$@" 2>&1 | tee "$work/job.log" || fail "the job failed"
  expect_no_fallback
}

# train MODEL [KEY=VALUE...] sets `losses` and `norms`, a line for each step, and `speed` in tokens/s: the median
# step after the first two. The variable `ranks` runs it on several.
train() {
  local words speeds start=(bundled)
  job_words "$@"
  rm -rf "$work/run"
  [[ -z ${ranks:-} ]] || start=(on_ranks "$ranks")
  run_job "${start[@]}" bin/strata train "${words[@]}"
  cat "$work/run/metrics.jsonl"
  losses=$(metric loss) norms=$(metric grad_norm)
  mapfile -t speeds < <(metric tokens_per_second)
  [[ $(wc -l <<<"$losses") == "${#speeds[@]}" && $(wc -l <<<"$norms") == "${#speeds[@]}" ]] ||
    fail "a loss or a gradient norm is not finite"
  speed=$(median "${speeds[@]:2}") || fail "the job has fewer than three steps"
}

# Prints one metric of the last job, a line for each step.
metric() {
  local line
  while read -r line; do
    [[ ! $line =~ \"$1\":\ ?([0-9][0-9.e+-]*) ]] || echo "${BASH_REMATCH[1]}"
  done <"$work/run/metrics.jsonl"
}

# Prints what the last job said of a topic, such as `attention`.
fact() {
  local line
  while IFS= read -r line; do
    [[ ! $line =~ ^"$1"\ +(.*) ]] || { echo "${BASH_REMATCH[1]}" && return; }
  done <"$work/job.log"
  return 1
}

# Prints KEY=VALUE for the given keys, as the last job settled them.
settled() {
  local line section=
  while IFS= read -r line; do
    [[ ! $line =~ ^([a-z_]+): ]] || section=${BASH_REMATCH[1]}
    if [[ $line =~ ^\ +([a-z_]+):\ ([^ ]+) && " $* " == *" $section.${BASH_REMATCH[1]} "* ]]; then
      echo "$section.${BASH_REMATCH[1]}=${BASH_REMATCH[2]}"
    fi
  done <"$work/run/job.yaml"
}

# Numbers

# Rounded to a whole number, and at least 1.
median() {
  local sorted
  (($# > 0)) || return 1
  mapfile -t sorted < <(printf '%.0f\n' "$@" | sort -n)
  echo $((sorted[($# - 1) / 2] > 0 ? sorted[($# - 1) / 2] : 1))
}

millionths() {
  local digits
  printf -v digits %.6f "$1"
  echo $((10#${digits/./}))
}

# expect_near WHAT MILLIONTHS LIST LIST holds two lists of numbers to a relative difference.
expect_near() {
  local a b index own other difference largest=0
  mapfile -t a <<<"$3"
  mapfile -t b <<<"$4"
  ((${#a[@]} == ${#b[@]})) || fail "$1: the runs have ${#a[@]} and ${#b[@]} steps"
  for index in "${!a[@]}"; do
    own=$(millionths "${a[index]}") other=$(millionths "${b[index]}")
    difference=$(((own - other) * 10 ** 6 / (other > 0 ? other : 1)))
    ((${difference#-} <= largest)) || largest=${difference#-}
  done
  ((largest <= $2)) || fail "$1 differ by ${largest}e-6, and may by ${2}e-6"
  figure "$1 differ by ${largest}e-6"
}

# Comparisons that several parts make

# offload MODEL TIER BUDGET trains with all state in that tier, and then on the GPU with the same order of sums. The
# two must have the same bits.
offload() {
  local choices expected common=(train.steps=3 deterministic=true)
  ((gpu_mebibytes == 0 || gpu_mebibytes > 15000)) || skip "the resident run needs a GPU of 16 GB"
  mkdir -p "$out/scratch"
  train "$1" "${common[@]}" memory.device="$3" offload.{parameters,gradients,optimizer}="$2" \
    offload.nvme_paths="['$out/scratch']"
  rmdir "$out/scratch"
  figure "$1 in $3, with its state in $2: $speed tokens/s"
  expected="$losses $norms"
  mapfile -t choices < <(settled train.micro_batch parallel.{schedule,wave} offload.recompute)
  train "$1" "${common[@]}" offload.{parameters,gradients,optimizer}=device "${choices[@]}"
  [[ "$losses $norms" == "$expected" ]] || fail "its losses or gradient norms differ from the resident run's"
  figure "the resident run's bits"
}

# Sets `speed` to Strata's on the benchmark, which is measured once in a run.
benchmark() {
  [[ -f $work/speed ]] || { train qwen2.5-1.5b && echo "$speed" >"$work/speed"; }
  speed=$(<"$work/speed")
}

# beside_pytorch MICRO_BATCH [OPTION...] times the benchmark's step in PyTorch, with the largest micro-batch that fits
# from that one down. It sets `percent` to Strata's speed over PyTorch's.
beside_pytorch() {
  local micro speeds peer_speed model=(benchmarks/models/qwen2.5-1.5b.json --device cuda)
  ((!rehearses)) || model=(benchmarks/gpu/rehearsal.json --device cpu)
  python3 -c "import torch, transformers, sys; sys.exit(not ($rehearses or torch.cuda.is_available()))" ||
    skip "no PyTorch with CUDA and transformers"
  for ((micro = $1; micro > 0; micro /= 2)); do
    PYTORCH_ALLOC_CONF=expandable_segments:True within python3 benchmarks/pytorch_peer.py "${model[@]}" \
      --precision bf16 --length "$length" --steps 5 --micro-batch "$micro" --accumulation $((sequences / micro)) \
      "${@:2}" >"$work/peer.json" 2>"$work/peer.log"
    cat "$work/peer.log" "$work/peer.json"
    [[ $(<"$work/peer.log") == *OutOfMemoryError* ]] || break
  done
  ((micro > 0)) || skip "the model does not fit this GPU in PyTorch"
  mapfile -t speeds < <(python3 -c 'import json, sys
peer = json.load(sys.stdin)
for seconds in peer["step_seconds"]: print(peer["tokens_per_step"] / seconds)' <"$work/peer.json")
  peer_speed=$(median "${speeds[@]:2}") || fail "PyTorch failed"
  figure "PyTorch: $peer_speed tokens/s, with micro-batches of $micro"
  benchmark
  percent=$((100 * speed / peer_speed))
  figure "Strata: $speed tokens/s, $percent% of that"
}
