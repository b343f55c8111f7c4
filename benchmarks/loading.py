#!/usr/bin/env python3
"""Measures what reading the data costs: on slow storage, and at the start of a job on a large corpus.

slow_files makes the storage slow, in every second pair of steps of one run, and each slowed pair is compared
with the mean of the two around it. A start is timed from the command to the end of its one step.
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

BATCH, LENGTH, DOCUMENT_LENGTH = 32, 512, 64


def train(options: argparse.Namespace, job: Path, keys: list[str], preload: str = "") -> tuple[float, int]:
    """Gives the seconds and the peak bytes."""
    shutil.rmtree(job.parent / "run", ignore_errors=True)
    command = [str(options.strata), "train", str(job), f"output={job.parent / 'run'}"]
    began = time.monotonic()
    _, peak = compare.run_process(
        [*command, "checkpoint.every=0", "export.at_end=false", *keys],
        {"STRATA_CACHE": str(job.parent / "cache"), "LD_PRELOAD": preload},
    )
    return time.monotonic() - began, peak


def on_slow_storage(options: argparse.Namespace, folder: Path, corpus: Path) -> str:
    job = corpora.write_job(folder, corpus, width=384, layers=4, length=LENGTH)
    library = options.strata.resolve().parent.parent / "lib/strata/libslow_files.so"
    train(options, job, [f"train.steps={4 * options.pairs + 6}", f"train.global_batch={BATCH}"], str(library))
    # The loop writes its own files between two steps' timings, so this is from end to end. Gap n follows the
    # line of step n + 1, and the first pair of each kind is warm-up.
    gaps = gaps_between_steps(folder / "run")[3:]
    pairs = [gaps[first] + gaps[first + 1] for first in range(0, len(gaps) - 1, 2)]
    ratios = [2 * pairs[slow] / (pairs[slow - 1] + pairs[slow + 1]) for slow in range(1, len(pairs) - 1, 2)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    waits = [step["wait_data_seconds"] for step in corpora.steps_of(folder / "run")[4:]]
    return (
        "| A plain step, s | Slower by, on average | Its standard error | Longest wait for data, ms |\n"
        "|--:|--:|--:|--:|\n"
        f"| {statistics.mean(pairs[::2]) / 2:.2f} | {statistics.mean(ratios) - 1:.1%} | {error:.1%} "
        f"| {1000 * max(waits):.1f} |\n"
    )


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
    parser.add_argument("--pairs", type=int, default=50, help="of slowed steps")
    options = parser.parse_args()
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
