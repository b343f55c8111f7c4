#!/usr/bin/env python3
"""Trains one model on two CPU ranks of one core each, in every layout of Strata and in its peers, in turn.

Each run is a fresh job. Its first two steps are warm-up, and speed is the median of the other steps of all
rounds. Peers get glibc's allocator tuned, and run compiled unless their name ends in -eager.
"""

import argparse
import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import compare
from compare import WARMUP_STEPS, Measurement

MPIRUN = ["mpirun", "--allow-run-as-root", "--use-hwthread-cpus", "--bind-to", "hwthread", "-np", "2"]

DATA = ["parallel.data=2", "parallel.tensor=1", "parallel.pipeline=1", "parallel.zero=0"]
PIPELINE = ["parallel.data=1", "parallel.tensor=1", "parallel.pipeline=2"]

# Strata's layouts. "one" is one rank on one core. "apart" is two such jobs at once, each with half the batch:
# what the machine allows when nothing is sent.
LAYOUTS = {
    "one": [],
    "apart": [],
    "data": DATA,
    "zero-1": [*DATA, "parallel.zero=1"],
    "zero-2": [*DATA, "parallel.zero=2"],
    "zero-3": [*DATA, "parallel.zero=3"],
    "tensor": ["parallel.data=1", "parallel.tensor=2", "parallel.pipeline=1"],
    "1f1b": [*PIPELINE, "parallel.schedule=1f1b"],
    "interleaved": [*PIPELINE, "parallel.schedule=interleaved"],
    "zero-bubble": [*PIPELINE, "parallel.schedule=zero-bubble"],
    "layer-major": [*PIPELINE, "parallel.schedule=layer-major"],
    "round-robin": ["parallel.schedule=round-robin"],
    # Only if asked for, with a model that has experts.
    "expert": [*DATA, "parallel.zero=1", "parallel.expert=2"],
}

# The layout that each peer matches. fsdp2-keep keeps gathered weights from forward to backward.
PEERS = {
    "ddp": "data",
    "deepspeed-1": "zero-1",
    "deepspeed-2": "zero-2",
    "fsdp2-keep": "zero-2",
    "deepspeed-3": "zero-3",
    "fsdp2": "zero-3",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    compare.add_shared_arguments(parser, batch=8, out="runs/benchmark-ranks")
    parser.add_argument("--model", default="gpt2-124m", help="a name in benchmarks/models, or a config file")
    everything = [*LAYOUTS, *PEERS, *(f"{peer}-eager" for peer in PEERS)]
    usual = [trainer for trainer in everything if trainer != "expert"]
    parser.add_argument("--trainers", nargs="+", default=usual, choices=everything, metavar="TRAINER")
    options = parser.parse_args()
    compare.check_shared_arguments(parser, options, [options.model], runs_strata=True)
    if options.batch % 2 != 0 or len(os.sched_getaffinity(0)) < 2:
        parser.error("this needs an even --batch, and two cores")
    options.threads = 1
    return options


def run_layout(layout: str, config: Path, options: argparse.Namespace) -> Measurement:
    on_core = [["taskset", "--cpu-list", str(core)] for core in sorted(os.sched_getaffinity(0))[:2]]
    if layout != "apart":
        return compare.run_strata(config, options, on_core[0] if layout == "one" else MPIRUN, LAYOUTS[layout])
    half = [f"train.global_batch={options.batch // 2}"]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda start: compare.run_strata(config, options, start, half), on_core)
    return Measurement(list(map(max, first.step_seconds, second.step_seconds)), first.peak_bytes)


def run_peer(trainer: str, config: Path, options: argparse.Namespace) -> Measurement:
    command = [*MPIRUN, options.python, str(compare.FOLDER / "pytorch_ranks_peer.py"), str(config)]
    command += [f"--trainer={trainer.removesuffix('-eager')}", f"--precision={options.precision}"]
    command += [f"--steps={options.steps}", f"--batch={options.batch // 2}", f"--length={options.length}"]
    command += [f"--port={compare.free_port()}", *([] if trainer.endswith("-eager") else ["--compile"])]
    return compare.run_peer(command, "tuned", WARMUP_STEPS)


def markdown(totals: dict[str, Measurement], options: argparse.Namespace) -> str:
    tokens = options.batch * options.length
    speeds = {name: tokens / statistics.median(total.step_seconds) for name, total in totals.items()}
    versions = sorted({total.version for total in totals.values()} - {""})
    setting = f"{options.model}, {options.batch} × {options.length} tokens a step in {options.precision}"
    lines = ["; ".join([compare.cpu_facts().get("model name", "CPU"), setting, *versions]) + ".", ""]
    lines += [
        "| Trainer | tokens/s | Slowest to fastest step | Peak GiB of a rank | Ratio |",
        "|---|--:|--:|--:|---|",
    ]
    for name, total in totals.items():
        match = PEERS.get(name.removesuffix("-eager"))
        ratio = ""
        if match in speeds:
            ratio = f"{match} is {speeds[match] / speeds[name]:.2f}× this"
        elif match is None and name != "one" and "one" in speeds:
            ratio = f"{speeds[name] / (2 * speeds['one']):.0%} of twice one"
        spread = f"{tokens / max(total.step_seconds):.0f} to {tokens / min(total.step_seconds):.0f}"
        peak = (max if match is None else min)(total.peak_bytes) / 2**30
        lines.append(f"| {name} | {speeds[name]:.0f} | {spread} | {peak:.2f} | {ratio} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    if not options.python and not set(options.trainers) <= set(LAYOUTS):
        options.python = compare.make_python("deepspeed")
    config = compare.config_path(options.model)
    totals = {trainer: Measurement() for trainer in options.trainers}
    for number in range(1, options.rounds + 1):
        for trainer, total in totals.items():
            run = (run_layout if trainer in LAYOUTS else run_peer)(trainer, config, options)
            total.add(run)
            print(f"round {number}, {trainer}: {run.describe()}", file=sys.stderr)
    report = {"format_version": 1, "trainers": {name: vars(total) for name, total in totals.items()}}
    (options.out / "results.json").write_text(json.dumps(report, indent=2) + "\n")
    (options.out / "results.md").write_text(markdown(totals, options))
    print(markdown(totals, options), end="")


if __name__ == "__main__":
    main()
