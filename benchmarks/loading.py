#!/usr/bin/env python3
"""Measures what reading the data costs: on slow storage, and at the start of a job on a large corpus.

strace makes the storage slow. It holds up every system call on a path or a descriptor, whatever the file.
The start is timed from the command to the end of its one step. Runs of each kind take turns.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import compare
import corpora

STEPS, BATCH, LENGTH, DOCUMENT_LENGTH = 12, 32, 512, 64
SLOWLY = "strace -f --seccomp-bpf -o /dev/null -e trace=%file,%desc -e inject=%file,%desc:delay_enter=1ms"


def train(options: argparse.Namespace, job: Path, keys: list[str], launcher: str = "") -> tuple[float, int]:
    """Gives the seconds and the peak bytes."""
    shutil.rmtree(job.parent / "run", ignore_errors=True)
    command = [*launcher.split(), str(options.strata), "train", str(job), f"output={job.parent / 'run'}"]
    began = time.monotonic()
    _, peak = compare.run_process(
        [*command, "checkpoint.every=0", "export.at_end=false", *keys],
        {"STRATA_CACHE": str(job.parent / "cache")},
    )
    return time.monotonic() - began, peak


def on_slow_storage(options: argparse.Namespace, folder: Path, corpus: Path) -> str:
    job = corpora.write_job(folder, corpus, width=384, layers=4, length=LENGTH)
    seconds: dict[str, list[float]] = {"": [], SLOWLY: []}
    waits: dict[str, list[float]] = {"": [], SLOWLY: []}
    for _ in range(options.rounds):
        for launcher in seconds:
            train(options, job, [f"train.steps={STEPS}", f"train.global_batch={BATCH}"], launcher)
            steady = corpora.steps_of(folder / "run")[compare.WARMUP_STEPS :]
            # The loop's own files are written between two steps' timings, so this is from end to end.
            seconds[launcher] += gaps_between_steps(folder / "run")[compare.WARMUP_STEPS :]
            waits[launcher] += [step["wait_data_seconds"] for step in steady]
    plain, slow = (statistics.median(each) for each in seconds.values())
    lines = ["| Storage | From step to step, s | Waiting for data, ms | Slower by |", "|---|--:|--:|--:|"]
    lines.append(f"| as it is | {plain:.3f} | {1000 * statistics.median(waits['']):.2f} | |")
    lines.append(
        f"| 1 ms slower in each call | {slow:.3f} | {1000 * statistics.median(waits[SLOWLY]):.2f} "
        f"| {slow / plain - 1:.1%} |"
    )
    return "\n".join(lines) + "\n"


def gaps_between_steps(run: Path) -> list[float]:
    """From the wall times in the TensorBoard file, whose records are a length, an event and checksums."""
    records = next((run / "tensorboard").iterdir()).read_bytes()
    times, offset = [], 0
    while offset < len(records):
        length = int.from_bytes(records[offset : offset + 8], "little")
        event = records[offset + 12 : offset + 12 + length]
        if b"train/loss" in event:
            times.append(memoryview(event[1:9]).cast("d")[0])
        offset += 16 + length
    return [later - earlier for earlier, later in zip(times, times[1:], strict=False)]


def at_the_start(options: argparse.Namespace, folder: Path, sizes: dict[int, Path]) -> str:
    keys = ["train.steps=1", "train.global_batch=8"]
    jobs = {}
    for documents, corpus in sizes.items():
        (folder / str(documents)).mkdir()
        jobs[documents] = corpora.write_job(folder / str(documents), corpus, 64, 2, LENGTH)
    first = {documents: train(options, job, keys) for documents, job in jobs.items()}
    later = [{documents: train(options, job, keys) for documents, job in jobs.items()} for _ in range(9)]
    lines = ["| Documents | First start, s | Its peak, MiB | Later starts, s | Their peak, MiB |"]
    lines.append("|--:|--:|--:|--:|--:|")
    for documents in sizes:
        seconds, peak = (statistics.median(each[documents][part] for each in later) for part in (0, 1))
        lines.append(
            f"| {documents:,} | {first[documents][0]:.2f} | {first[documents][1] / 2**20:.1f} "
            f"| {seconds:.3f} | {peak / 2**20:.1f} |"
        )
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strata", type=Path, default=compare.FOLDER.parent / "build/release/bin/strata")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not shutil.which("strace"):
        parser.error("strace is missing. Install it")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of their own, since a child's peak memory starts from its parent's.
        sizes = {documents: folder / f"corpus-{documents}" for documents in (10**6, 10**7)}
        for documents, corpus in sizes.items():
            call = f"corpora.write_corpus(corpora.Path({str(corpus)!r}), {documents}, {DOCUMENT_LENGTH})"
            compare.run_process(
                [sys.executable, "-c", f"import corpora; {call}"], {"PYTHONPATH": str(compare.FOLDER)}
            )
        time.sleep(2)  # Strata waits as long before it takes notes on new files
        print(at_the_start(options, folder, sizes))
        print(on_slow_storage(options, folder, sizes[10**6]), end="")


if __name__ == "__main__":
    main()
