# shellcheck shell=bash disable=SC2154  # `run` and tools.sh set the variables
# Writes report.md, anew after each part, so that a run that is ended still leaves one. It quotes no variable of
# the environment, and hides the host's name and the home folder.

# Prints the file name that a library resolves to, which has its version if it came with the toolkit.
library_version() {
  local folder folders file
  IFS=: read -ra folders <<<"$libraries:/usr/lib/$(uname -m)-linux-gnu:/usr/lib64"
  for folder in "${folders[@]}"; do
    for file in "$folder/$1".so.*; do
      [[ ! -e $file ]] || { basename "$(realpath "$file")" && return; }
    done
  done
  echo "no $1"
}

describe_host() {
  local nodes=(/sys/devices/system/node/node[0-9]*) wheel names=()
  for wheel in "$wheels"/../{nvidia_cublas,nvidia_cudnn_cu,nvidia_nccl,torch-,transformers-}*.dist-info; do
    [[ ! -d $wheel ]] || names+=("$(basename "$wheel" .dist-info)")
  done
  echo "| Strata | $(<VERSION) |"
  echo "| GPU | $gpu, $gpu_mebibytes MiB, compute capability $capability |"
  echo "| Driver | $driver |"
  echo "| Libraries | $(library_version libcublasLt), $(library_version libcudnn), $(library_version libnccl) |"
  echo "| Python's packages | ${names[*]:-none} |"
  echo "| CPU | $(field 'model name' /proc/cpuinfo), $(nproc) CPUs, NUMA nodes: ${#nodes[@]} |"
  echo "| Host | Linux $(uname -r), $host_gibibytes GiB of memory free |"
  echo "| Overrides | ${overrides[*]:-none} |"
}

write_report() {
  local text name
  text=$(
    echo "# Strata's GPU check, $(date -u +%F)"
    ((!rehearses)) || printf '\n%s\n' "**A rehearsal on the CUDA emulator. No figure here is a GPU's.**"
    printf '\n| | |\n|---|---|\n%s\n' "$(<"$work/host")"
    printf '\n| Part | Verdict | Seconds | Figures |\n|---|---|--:|---|\n%s\n' "$(<"$work/parts")"
    [[ ! -s $work/targets ]] ||
      printf '\n| Target | Measured | Needed | |\n|---|--:|--:|---|\n%s\n' "$(<"$work/targets")"
    cat "$work/details"
  )
  text=${text//"$out"/RESULTS}
  text=${text//"$here"/BUNDLE}
  [[ ${HOME:-/} == / ]] || text=${text//"$HOME"/'~'}
  # Only where programs print it, since a host may be called "gpu".
  for name in "$(uname -n)" "${HOSTNAME%%.*}"; do
    while [[ HOST != "$name"* && $text =~ (\ on\ |\ node\ |[Hh]ost:\ +)"$name" ]]; do
      text=${text//"${BASH_REMATCH[0]}"/${BASH_REMATCH[1]}HOST}
    done
    text=${text//"$name:"/HOST:}
  done
  echo "$text" >"$out/report.md"
}

begin_report() {
  describe_host >"$work/host"
  touch "$work/parts" "$work/details"
  echo "$gpu, $gpu_mebibytes MiB, driver $driver"
  write_report
}

# record_part NAME VERDICT SECONDS FIGURES
record_part() {
  printf '%-12s %-10s %3d s  %s\n' "$@"
  echo "| $1 | $2 | $3 | ${4//|/\\|} |" >>"$work/parts"
  if [[ $2 == FAILED ]]; then
    tail -n 8 "$out/$1.log"
    # shellcheck disable=SC2016  # Markdown
    printf '\n## The end of %s.log\n\n```text\n%s\n```\n' "$1" "$(tail -n 40 "$out/$1.log" | cut -c 1-400)" >>"$work/details"
  fi
  write_report
}
