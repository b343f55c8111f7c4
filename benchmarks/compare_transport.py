#!/usr/bin/env python3
"""Trains one model on two CPU replicas over a slow link, with each parallel.transport in turn.

The ranks talk TCP over the loopback device of a network namespace of their own, which tc slows down. Both
directions share its rate. The planner measures that link, and chooses all but the number of replicas: left
free, it would avoid the gradients' traffic altogether with a pipeline. Each run is a fresh job. Its first two
steps are warm-up, and a step's time is the median of the other steps of all rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import compare
from compare import WARMUP_STEPS

TRANSPORTS = ["fp32", "bf16", "int8"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
OVER_TCP = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]

# Runs its arguments after the first, which is the rate. The namespace ends with them.
SLOW_DOWN = """PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
tc qdisc add dev lo root tbf rate "$1" burst 256k latency 200ms
shift
exec "$@"
"""


@dataclass
class Runs:
    """Those of one transport."""

    step_seconds: list[float] = field(default_factory=list)  # steady steps only
    layout: str = ""


def behind_slow_link(rate: str) -> list[str]:
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-ec", SLOW_DOWN, "sh", rate]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    compare.add_shared_arguments(parser, batch=2, out="runs/benchmark-transport")
    parser.set_defaults(rounds=1, steps=4, length=64)
    parser.add_argument(
        "--model", default="smollm2-135m", help="a name in benchmarks/models, or a config file"
    )
    parser.add_argument("--rate", default="200mbit", help="of the link, as tc spells it")
    parser.add_argument("--transports", nargs="+", default=TRANSPORTS, choices=TRANSPORTS)
    options = parser.parse_args()
    compare.check_shared_arguments(parser, options, [options.model], runs_strata=True)
    if options.batch % 2 != 0:
        parser.error("this needs an even --batch")
    trial = subprocess.run([*behind_slow_link(options.rate), "true"], capture_output=True, text=True)
    if trial.returncode != 0:
        parser.error(
            f"cannot slow a link to {options.rate}, which takes network namespaces and iproute2: "
            + trial.stderr.strip()
        )
    options.threads = 1
    return options


def add_run(runs: Runs, transport: str, cache: Path, options: argparse.Namespace) -> None:
    # With the user's cache, the planner would take this link for the machine's own, or the reverse.
    launcher = [*behind_slow_link(options.rate), "env", f"STRATA_CACHE={cache}", *MPIRUN, *OVER_TCP]
    keys = ["parallel.data=2", f"parallel.transport={transport}"]
    with tempfile.TemporaryDirectory() as folder:
        run = compare.train_strata(Path(folder), compare.config_path(options.model), options, launcher, keys)
    runs.step_seconds += [step["step_seconds"] for step in run.steps[WARMUP_STEPS:]]
    line = next(line for line in run.output.splitlines() if line.startswith("layout"))
    runs.layout = line.partition(": ")[2]


def markdown(totals: dict[str, Runs], options: argparse.Namespace) -> str:
    seconds = {name: statistics.median(runs.step_seconds) for name, runs in totals.items()}
    setting = f"{options.model}, {options.batch} × {options.length} tokens a step in {options.precision}"
    lines = [f"{compare.cpu_facts().get('model name', 'CPU')}; {setting}; {options.rate}.", ""]
    lines += ["| `transport` | The planner's layout | Seconds a step | Speed |", "|---|---|--:|--:|"]
    for name, runs in totals.items():
        ratio = f"{seconds['fp32'] / seconds[name]:.2f}×" if "fp32" in seconds else ""
        lines.append(f"| `{name}` | {runs.layout} | {seconds[name]:.2f} | {ratio} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    totals = {transport: Runs() for transport in options.transports}
    with tempfile.TemporaryDirectory() as cache:
        for number in range(1, options.rounds + 1):
            for transport, runs in totals.items():
                add_run(runs, transport, Path(cache), options)
                print(f"round {number}, {transport}: {runs.step_seconds[-1]:.2f} s a step", file=sys.stderr)
    report = {"format_version": 1, "transports": {name: vars(runs) for name, runs in totals.items()}}
    (options.out / "results.json").write_text(json.dumps(report, indent=2) + "\n")
    (options.out / "results.md").write_text(markdown(totals, options))
    print(markdown(totals, options), end="")


if __name__ == "__main__":
    main()
