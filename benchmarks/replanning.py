#!/usr/bin/env python3
"""Slows one of two CPU ranks to half in mid-run, and compares the speed that `strata launch` regains by
itself with that of the best uneven plan. It exits 1 below 90%.

Each rank is tied to a core, and the second is then suspended for 10 ms of every 20. Once the job has planned
again, that ends, and the rank should get its share back. Plans that are given by hand then run under the same
slowing: two replicas, with and without ZeRO, at the split of the batch that suits the speeds and at its
neighbours, and two stages in either order. A step's time is the median of --steps, after two of warm-up.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import compare
from compare import WARMUP_STEPS

TARGET = 0.9
PAUSE_SECONDS = 0.01
MOST_STEPS = 200  # that the job may take to follow a change


class Launch:
    """`strata launch` on two ranks, each tied to one of the first two cores."""

    def __init__(self, run: Path, process: "subprocess.Popen[bytes]") -> None:
        self.run, self.process = run, process
        self.ranks: dict[int, int] = {}  # their processes

    def lines(self, name: str) -> list[dict[str, Any]]:
        text = (self.run / name).read_text() if (self.run / name).exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def log(self) -> str:
        return self.run.with_suffix(".log").read_text()

    def step(self) -> int:
        return len(self.lines("metrics.jsonl"))

    def replans(self) -> list[dict[str, Any]]:
        return [event for event in self.lines("events.jsonl") if event["event"] == "replan"]

    def wait_until(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            if self.process.poll() is not None:
                sys.exit(f"strata launch ended early:\n{self.log()}")
            time.sleep(0.5)

    def tie_ranks(self) -> None:
        self.wait_until(lambda: self.step() > 0)
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                variables = (process / "environ").read_bytes().decode(errors="replace").split("\0")
                for rank, core in enumerate(cores()):
                    if {f"STRATA_BENCHMARK={self.run}", f"OMPI_COMM_WORLD_RANK={rank}"} <= set(variables):
                        self.ranks[rank] = int(process.name)
                        for thread in (process / "task").iterdir():
                            os.sched_setaffinity(int(thread.name), {core})

    def step_seconds(self, count: int) -> float:
        first = self.step() + WARMUP_STEPS
        self.wait_until(lambda: self.step() >= first + count)
        steps = self.lines("metrics.jsonl")[first : first + count]
        return float(statistics.median(step["step_seconds"] for step in steps))

    def steps_until_replan(self) -> int:
        first, before = self.step(), len(self.replans())
        self.wait_until(lambda: len(self.replans()) > before or self.step() > first + MOST_STEPS)
        if len(self.replans()) == before:
            sys.exit(f"The job has not planned again in {MOST_STEPS} steps:\n{self.log()}")
        return int(self.replans()[-1]["step"]) - first


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))[:2]


@contextlib.contextmanager
def launched(job: Path, name: str, keys: list[str], options: argparse.Namespace) -> Iterator[Launch]:
    run = job.parent / name
    # The job's other keys are the defaults, and its profile is measured before any rank is slow.
    keys = [f"output={run}", "train.steps=100000", "checkpoint.every=30m", *keys]
    variables = os.environ | {"STRATA_BENCHMARK": str(run), "STRATA_CACHE": str(job.parent / "cache")}
    command = [str(options.strata.resolve()), "launch", "-n", "2", str(job), *keys]
    with run.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=variables)
        try:
            launch = Launch(run, process)
            launch.tie_ranks()
            yield launch
        finally:
            process.terminate()
            process.wait()


@contextlib.contextmanager
def second_rank_slowed(launch: Launch) -> Iterator[None]:
    """A busy loop would take another share of the core with each scheduler, and with each plan."""
    is_over = threading.Event()

    def suspend_half_the_time() -> None:
        while not is_over.is_set():
            for number in (signal.SIGSTOP, signal.SIGCONT):
                time.sleep(PAUSE_SECONDS - time.monotonic() % PAUSE_SECONDS)
                os.kill(launch.ranks[1], number)

    thread = threading.Thread(target=suspend_half_the_time)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def plans_by_hand(batch: int, layers: int) -> dict[str, list[str]]:
    plans = {}
    for slow in range(round(batch / 3) - 1, round(batch / 3) + 2):
        for zero in (0, 1):
            state = ", state_shares: [2, 1]" if zero else ""
            stages = f"[{{ranks: [0, 1], batch_shares: [{batch - slow}, {slow}]{state}}}]"
            keys = [f"parallel.stages={stages}", f"parallel.zero={zero}", "recovery.replan=false"]
            plans[f"{batch - slow} : {slow} sequences, ZeRO-{zero}"] = keys
    fast = round(2 * layers / 3)
    stages_of = [f"{{ranks: [0], layers: {fast}}}", f"{{ranks: [1], layers: {layers - fast}}}"]
    for place, order in (("first", stages_of), ("last", stages_of[::-1])):
        keys = [f"parallel.stages=[{', '.join(order)}]", "recovery.replan=false"]
        plans[f"{fast} : {layers - fast} layers, the fast rank {place}"] = keys
    return plans


def measure(job: Path, options: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {}
    with launched(job, "adapting", [], options) as launch:
        results["healthy_seconds"] = launch.step_seconds(options.steps)
        with second_rank_slowed(launch):
            results["steps_to_adapt"] = launch.steps_until_replan()
            slowed = launch.lines("metrics.jsonl")[-options.steps :]
            results["slowed_seconds"] = statistics.median(step["step_seconds"] for step in slowed)
            results["adapted_seconds"] = launch.step_seconds(options.steps)
        results["steps_to_recover"] = launch.steps_until_replan()
        results["recovered_seconds"] = launch.step_seconds(options.steps)
        results["replans"] = launch.replans()
    print(json.dumps(results), file=sys.stderr)
    results["by_hand"] = {}
    config = json.loads(compare.config_path(options.model).read_text())
    layers = config.get("num_hidden_layers") or config["n_layer"]
    for number, (name, keys) in enumerate(plans_by_hand(options.batch, layers).items()):
        with launched(job, f"by-hand-{number}", keys, options) as launch, second_rank_slowed(launch):
            results["by_hand"][name] = launch.step_seconds(options.steps)
        print(f"{name}: {results['by_hand'][name]:.2f} s a step", file=sys.stderr)
    results["share_of_best"] = min(results["by_hand"].values()) / results["adapted_seconds"]
    return results


def markdown(results: dict[str, Any], options: argparse.Namespace) -> str:
    best = min(results["by_hand"], key=results["by_hand"].get)
    setting = f"{options.model}, {options.batch} × {options.length} tokens a step in {options.precision}"
    rows = {
        "Both ranks at full speed": results["healthy_seconds"],
        "One is slowed": results["slowed_seconds"],
        f"Planned again, {results['steps_to_adapt']} steps later": results["adapted_seconds"],
        f"The best plan by hand: {best}": results["by_hand"][best],
        f"It recovers; planned again {results['steps_to_recover']} steps later": results["recovered_seconds"],
    }
    lines = [
        f"{compare.cpu_facts().get('model name', 'CPU')}; {setting}.",
        "",
        "| | Seconds a step |",
        "|---|--:|",
    ]
    lines += [f"| {name} | {seconds:.2f} |" for name, seconds in rows.items()]
    lines += ["", f"By itself, the job reaches {results['share_of_best']:.0%} of that best plan's speed."]
    return "\n".join(lines) + "\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    compare.add_shared_arguments(parser, batch=12, out="runs/benchmark-replanning")
    parser.set_defaults(steps=8, length=256)
    parser.add_argument("--model", default="llama-19m", help="a name in benchmarks/models, or a config file")
    options = parser.parse_args()
    compare.check_shared_arguments(parser, options, [options.model], runs_strata=True)
    if len(cores()) < 2 or options.batch < 6:
        parser.error("this needs two cores, and a --batch of at least 6")
    options.threads = 1
    return options


def main() -> int:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        job = compare.write_job(Path(folder), compare.config_path(options.model), options)
        results = measure(job, options)
    (options.out / "results.json").write_text(json.dumps({"format_version": 1, **results}, indent=2) + "\n")
    (options.out / "results.md").write_text(markdown(results, options))
    print(markdown(results, options), end="")
    return 0 if results["share_of_best"] >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
