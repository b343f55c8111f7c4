#!/usr/bin/env python3
"""Holds the planner to real runs on two cores. docs/planner.md explains each part."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import compare

ROOT = Path(__file__).resolve().parent.parent
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
LENGTH = 256
STEPS = 5  # the first two are not counted
CONFIG = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}

RESIDENT = [f"offload.{key}=device" for key in ("parameters", "gradients", "optimizer", "activations")]
USUAL = [
    *RESIDENT,
    "offload.recompute=none",
    "train.micro_batch=2",
    "parallel.zero=0",
    "parallel.schedule=1f1b",
]
IN_WAVES = "parallel.schedule=layer-major parallel.wave=2"

# Data, tensor and pipeline degrees, and further keys.
LAYOUTS = {
    "one rank": (1, 1, 1, ""),
    "full recomputation": (1, 1, 1, "offload.recompute=full"),
    "optimizer on the host": (1, 1, 1, "offload.optimizer=host"),
    "optimizer on NVMe": (1, 1, 1, "offload.optimizer=nvme"),
    "weights on the host": (1, 1, 1, f"offload.parameters=host offload.optimizer=host {IN_WAVES}"),
    "LoRA": (1, 1, 1, "model.lora.rank=16"),
    "data": (2, 1, 1, ""),
    "data, fp32": (2, 1, 1, "train.precision=fp32"),
    "ZeRO-1": (2, 1, 1, "parallel.zero=1"),
    "ZeRO-2": (2, 1, 1, "parallel.zero=2 offload.recompute=selective"),
    "ZeRO-3": (2, 1, 1, f"parallel.zero=3 {IN_WAVES}"),
    "tensor": (1, 2, 1, ""),
    "1F1B": (1, 1, 2, ""),
    "interleaved": (1, 1, 2, "parallel.schedule=interleaved parallel.virtual_stages=2 train.micro_batch=1"),
    "zero-bubble": (1, 1, 2, "parallel.schedule=zero-bubble train.micro_batch=1"),
    "round-robin": (1, 1, 2, "parallel.schedule=round-robin parallel.wave=2 offload.parameters=host"),
}


Rank = tuple[list[str], list[str]]  # what comes before `strata`, and its own keys


class Bench:
    """A folder with a job."""

    def __init__(self, folder: Path, strata: Path) -> None:
        self.folder, self.strata, self.runs = folder, str(strata.resolve()), 0
        chance = random.Random(0)
        rows = (chance.choices(range(8192), k=LENGTH) for _ in range(256))
        (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        job = {
            "output": "run",
            "device": "cpu",
            "model": {"config": CONFIG},
            "data": {"train": "rows.jsonl", "sequence_length": LENGTH, "packing": False},
            "train": {"steps": STEPS, "global_batch": 8},
            "checkpoint": {"every": 0},
            "export": {"at_end": False},
        }
        self.job = str(folder / "job.yaml")
        Path(self.job).write_text(json.dumps(job))

    def call(
        self, ranks: Sequence[Rank], words: list[str], launcher: Sequence[str] = MPIRUN
    ) -> tuple[str, int]:
        """Gives the output, and the peak resident bytes of the largest rank."""
        commands = [[*before, self.strata, *words, *keys] for before, keys in ranks]
        line = commands[0]
        if len(ranks) > 1 and all(command == line for command in commands):
            line = [*launcher, "-np", str(len(ranks)), *line]  # --map-by starts anew with each command
        elif len(ranks) > 1:
            line = [*launcher, *(word for command in commands for word in [":", "-np", "1", *command])]
            line.remove(":")
        return compare.run_process(line, {"STRATA_CACHE": str(self.folder / "cache")})

    def profile(self, ranks: Sequence[Rank], launcher: Sequence[str] = MPIRUN) -> str:
        path = str(self.folder / f"cluster-{len(ranks)}.yaml")
        self.call(
            ranks, ["profile", "--out", path, "device=cpu", f"offload.nvme_paths={self.folder}"], launcher
        )
        return path

    def plan(self, cluster: str, *keys: str) -> dict[str, Any]:
        output, _ = self.call([([], [])], ["plan", self.job, *keys, "--cluster", cluster, "--json"])
        return dict(json.loads(output)["plans"][0])

    def train(
        self, ranks: Sequence[Rank], *keys: str, job: str = "", launcher: Sequence[str] = MPIRUN
    ) -> tuple[float, int]:
        """Gives the median step's seconds, and the peak bytes."""
        self.runs += 1
        run = self.folder / f"run-{self.runs}"
        _, peak = self.call(ranks, ["train", job or self.job, f"output={run}", *keys], launcher)
        lines = (run / "metrics.jsonl").read_text().splitlines()[2:]
        return statistics.median(json.loads(line)["step_seconds"] for line in lines), peak


def degrees(data: int, tensor: int, pipeline: int) -> list[str]:
    return [f"parallel.data={data}", f"parallel.tensor={tensor}", f"parallel.pipeline={pipeline}"]


def check_layouts(bench: Bench) -> None:
    ranks: dict[int, list[Rank]] = {1: [([], ["threads=2"])], 2: [([], ["threads=1"])] * 2}
    clusters = {count: bench.profile(ranks[count]) for count in ranks}
    time_errors, memory_errors = [], []
    print("| Layout | Simulated s | Measured s | Error | Planned MiB | Peak MiB | Error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (data, tensor, pipeline, more) in LAYOUTS.items():
        count, keys = data * tensor * pipeline, [*USUAL, *degrees(data, tensor, pipeline), *more.split()]
        plan = bench.plan(clusters[count], *keys)
        seconds, peak = bench.train(ranks[count], *keys)
        planned = max(rank["device_bytes"] + rank["host_bytes"] for rank in plan["ranks"])
        time_errors.append(plan["step_seconds"] / seconds - 1)
        memory_errors.append(planned / peak - 1)
        print(
            f"| {name} | {plan['step_seconds']:.3f} | {seconds:.3f} | {time_errors[-1]:+.1%} "
            f"| {planned >> 20} | {peak >> 20} | {memory_errors[-1]:+.1%} |",
            flush=True,
        )
    for what, errors in (("Step time", time_errors), ("Memory", memory_errors)):
        print(
            f"{what}: mean error {statistics.mean(map(abs, errors)):.1%}, worst {max(map(abs, errors)):.1%}"
        )


def report_plan(plan: dict[str, Any], seconds: float) -> None:
    print(f"Planned: {json.dumps(plan['job'])}")
    print(f"  simulated {plan['step_seconds']:.3f} s, measured {seconds:.3f} s")


def check_unequal(bench: Bench) -> None:
    """One rank may not use bf16 instructions or, where there are none, shares its core with a busy loop."""
    pins = [["taskset", "--cpu-list", str(core)] for core in sorted(os.sched_getaffinity(0))[:2]]
    if compare.native_precision() == "bf16":
        plan_for_unequal(bench, [pins[0], [*pins[1], "env", "STRATA_NO_BF16=1"]])
        return
    with subprocess.Popen([*pins[1], "sh", "-c", "while :; do :; done"]) as rival:
        try:
            plan_for_unequal(bench, pins)
        finally:
            rival.kill()


def plan_for_unequal(bench: Bench, starts: list[list[str]]) -> None:
    """The first rank is the faster, and has too little memory for the whole job."""
    ranks: list[Rank] = [(starts[0], ["threads=1", "memory.device=256MiB"]), (starts[1], ["threads=1"])]
    keys = ["train.precision=bf16", "model.config.hidden_size=384", "model.config.intermediate_size=1024"]
    batch, planned_job = "train.global_batch=16", str(bench.folder / "planned.yaml")
    plan = bench.plan(bench.profile(ranks), *keys, batch, "--out", planned_job)
    planned, _ = bench.train(ranks, job=planned_job)
    even, _ = bench.train(ranks, "train.steps=4", *keys, batch, *degrees(2, 1, 1))
    speeds = [8 / bench.train([(start, ["threads=1"])], *keys)[0] for start in starts]
    report_plan(plan, planned)
    print(f"  alone, the ranks train {speeds[0]:.2f} and {speeds[1]:.2f} sequences a second")
    print(f"  the plan reaches {16 / planned / sum(speeds):.0%} of that sum")
    print(f"  the even split reaches {16 / even / sum(speeds):.0%}")


def check_link(bench: Bench) -> None:
    """Two hosts of one rank each, with a cable as it is and then slowed."""
    ranks: list[Rank] = [([], ["threads=1"])] * 2
    planned_job = str(bench.folder / "planned.yaml")
    for rate in ("", "400mbit"):
        launcher = ["env", f"RATE={rate}", str(ROOT / "tests/launcher/on_two_hosts"), "--map-by", "node"]
        plan = bench.plan(bench.profile(ranks, launcher), "--out", planned_job)
        print(f"Cable: {rate or 'not slowed'}")
        report_plan(plan, bench.train(ranks, job=planned_job, launcher=launcher)[0])
        even, _ = bench.train(
            ranks, "train.steps=3", *USUAL, *degrees(2, 1, 1), "parallel.zero=1", launcher=launcher
        )
        print(f"  data-parallel ZeRO-1 takes {even:.3f} s")


def main() -> None:
    parts = {"layouts": check_layouts, "unequal": check_unequal, "link": check_link}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--strata", type=Path, default=ROOT / "build/release/bin/strata")
    options = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("This needs two cores.")
    for part in options.parts:
        with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
            parts[part](Bench(Path(folder), options.strata))


if __name__ == "__main__":
    main()
