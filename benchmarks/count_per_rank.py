#!/usr/bin/env python3
"""Counts what each rank opens, reads and says to the others, as a job of a tiny model gets more ranks.

Each job has two samples for each rank. It starts, takes ten steps and saves; a second command resumes, takes
ten more, saves and exports. strace counts the opens and the bytes read of the data, the cache and the run
folder. message_meter counts the bytes of control messages, sent and received.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import compare
import corpora

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "btl", "self,vader"]
TRACE = """log=$1.$OMPI_COMM_WORLD_RANK; meter=$2; shift 2
exec strace -ff --seccomp-bpf -y -s 0 -o "$log" -e trace=open,openat,read,pread64 -E LD_PRELOAD="$meter" "$@"
"""
STEPS = 20
STOPPED = 75
EACH_SECOND = ("run/.lock", "run/metrics.prom")  # which the first rank renews by the clock


@dataclass
class Counts:
    opens: int = 0
    read_bytes: int = 0
    control_bytes: int = 0
    heartbeat_bytes_a_second: float = 0

    def add_calls(self, log: Path, folder: Path) -> None:
        for line in log.read_text(errors="replace").splitlines():
            if str(folder) not in line or any(name in line for name in EACH_SECOND):
                continue
            if line.startswith("open"):
                self.opens += 1
            elif found := re.search(r"= (\d+)$", line):
                self.read_bytes += int(found[1])


def count(options: argparse.Namespace, job: Path, ranks: int, zero: int) -> list[Counts]:
    folder = job.parent
    shutil.rmtree(folder / "run", ignore_errors=True)
    keys = [f"output={folder / 'run'}", f"train.steps={STEPS}", f"train.stop_after={STEPS // 2}"]
    keys += [f"train.global_batch={2 * ranks}", f"parallel.data={ranks}", f"parallel.zero={zero}"]
    keys += ["train.micro_batch=2", "offload.io=threads"]  # strace does not see the reads of io_uring
    counts = [Counts() for _ in range(ranks)]
    for expected in (STOPPED, 0):
        with tempfile.TemporaryDirectory() as name:
            logs = Path(name)
            meter = options.strata.parent.parent / "lib/strata/libmessage_meter.so"
            command = [*MPIRUN, "-np", str(ranks), "sh", "-c", TRACE, "sh", str(logs / "calls"), str(meter)]
            variables = {"STRATA_CACHE": str(folder / "cache"), "MESSAGE_METER": str(logs / "messages")}
            began = time.monotonic()
            result = subprocess.run(
                [*command, str(options.strata), "train", str(job), *keys],
                env=os.environ | variables | {"OMPI_MCA_orte_abort_on_non_zero_status": "0"},
                capture_output=True,
                text=True,
                check=False,
            )
            seconds = time.monotonic() - began
            if len(corpora.steps_of(folder / "run")) != (STEPS // 2 if expected == STOPPED else STEPS):
                raise SystemExit(f"The job on {ranks} ranks failed:\n{result.stderr}")
            for rank, own in enumerate(counts):
                for log in logs.glob(f"calls.{rank}.*"):
                    own.add_calls(log, folder)
                messages = json.loads((logs / f"messages.{rank}").read_text())
                own.control_bytes += messages["control"]
                beats = messages.get("heartbeats", 0) / seconds
                own.heartbeat_bytes_a_second = max(own.heartbeat_bytes_a_second, beats)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strata", type=Path, default=compare.FOLDER.parent / "build/release/bin/strata")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--zero", type=int, nargs="+", default=[1, 3])
    options = parser.parse_args()
    options.strata = options.strata.resolve()
    if not shutil.which("strace"):
        parser.error("strace is missing. Install it")
    print("| ZeRO | Ranks | Opens | Read, KiB | Control, KiB | Heartbeats, KiB/s |")
    print("|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = corpora.write_corpus(folder / "corpus", documents=10**6, mean_length=64)
        job = corpora.write_job(folder, corpus, width=32, layers=2, length=128)
        once = [f"output={folder / 'first'}", "train.steps=1"]  # which indexes the corpus
        compare.run_process(
            [str(options.strata), "train", str(job), *once], {"STRATA_CACHE": f"{name}/cache"}
        )
        columns = {"opens": 1, "read_bytes": 1024, "control_bytes": 1024, "heartbeat_bytes_a_second": 1024}
        for zero in options.zero:
            for ranks in options.ranks:
                counts = count(options, job, ranks, zero)
                cells = [str(zero), str(ranks)]
                for column, unit in columns.items():
                    first, *others = (getattr(each, column) / unit for each in counts)
                    digits = 1 if column.startswith("heartbeat") else 0
                    cells.append(f"{first:,.{digits}f} ({max(others):,.{digits}f})")
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
