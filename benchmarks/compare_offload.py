#!/usr/bin/env python3
"""Measures offloading to NVMe on the CPU: what it costs in speed, what it fits, and how DeepSpeed compares.

Each run is a fresh process. Where speed is measured, the runs take turns, their first two steps are warm-up,
and a figure is the median of the other steps of all rounds. Memory is the peak resident size.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import compare
from compare import WARMUP_STEPS, Measurement, Training

Row = dict[str, Any]  # of the printed table, by heading

GIB = 2**30
MICRO_BATCH = 4  # sequences, at most

# A model, and where its state goes: "auto" leaves that to the budget.
CAPACITY_CASES = {
    "tenth": ("qwen2.5-tenth", "auto"),
    "tenth-nvme": ("qwen2.5-tenth", "nvme"),
    "full": ("qwen2.5-1.5b", "auto"),
    "full-nvme": ("qwen2.5-1.5b", "nvme"),
    "experts": ("qwen3-moe-2b", "auto"),
}

# DeepSpeed's allocator, and the options of deepspeed_nvme_peer.py. The last uses the least memory.
DEEPSPEEDS = {
    "deepspeed-compiled": ("huge", ["--compile"]),
    "deepspeed-pipelined": ("huge", ["--compile", "--pipeline"]),
    "deepspeed-eager": ("huge", []),
    "deepspeed-lean": ("default", ["--compile"]),
}


def state_on(tier: str, options: argparse.Namespace) -> list[str]:
    keys = [f"offload.{part}={tier}" for part in ("parameters", "gradients", "optimizer")]
    return keys if tier == "device" else [*keys, f"offload.nvme_paths={json.dumps([str(options.folder)])}"]


def train_for_speed(tier: str, options: argparse.Namespace) -> Training:
    keys = [f"train.micro_batch={min(options.batch, MICRO_BATCH)}", f"offload.recompute={options.recompute}"]
    keys += ["offload.activations=device", *state_on(tier, options), *options.keys]
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        return compare.train_strata(Path(folder), compare.config_path(options.model), options, keys=keys)


def steady(runs: list[Training], metric: str) -> list[float]:
    return [step[metric] for run in runs for step in run.steps[WARMUP_STEPS:]]


def speed_with_spread(tokens: int, seconds: list[float]) -> str:
    median, slowest, fastest = (
        tokens / step for step in (statistics.median(seconds), max(seconds), min(seconds))
    )
    return f"{median:.0f} ({slowest:.0f} to {fastest:.0f})"


def largest_difference(runs: list[Training]) -> float:
    """Relative, from the first run. Zero is the same bits."""
    pairs = [pair for run in runs for pair in zip(runs[0].steps, run.steps, strict=True)]
    return float(
        max(abs(step[key] / first[key] - 1) for first, step in pairs for key in ("loss", "grad_norm"))
    )


def curve(options: argparse.Namespace) -> Iterator[Row]:
    """Speed with all state on NVMe against the resident run, by the tokens in a step."""
    for batch in options.batches:
        options.batch = batch
        runs: dict[str, list[Training]] = {"device": [], "nvme": []}
        for number in range(options.rounds):
            for tier in sorted(runs, reverse=number % 2 == 1):  # neither always goes first
                runs[tier].append(train_for_speed(tier, options))
        tokens = options.batch * options.length
        resident, offloaded = (steady(runs[tier], "step_seconds") for tier in ("device", "nvme"))
        waits = [key for key in runs["nvme"][0].steps[0] if re.fullmatch(r"wait_\w+_seconds", key)]
        yield {
            "Tokens a step": tokens,
            "Resident, tokens/s": speed_with_spread(tokens, resident),
            "On NVMe": speed_with_spread(tokens, offloaded),
            "Share": f"{statistics.median(resident) / statistics.median(offloaded):.0%}",
            **{f"`{key}`": f"{statistics.median(steady(runs['nvme'], key)):.3f}" for key in waits},
            "Peak GiB": " and ".join(
                f"{max(run.peak_bytes for run in both) / GIB:.2f}" for both in runs.values()
            ),
            "Loss and norm differ by": f"{largest_difference(runs['device'] + runs['nvme']):.1g}",
        }


def printed_bytes(output: str) -> float:
    found = re.search(r"^memory +([\d.]+) ([MG])iB", output, re.MULTILINE)
    if not found:
        sys.exit(f"Strata printed no memory line that starts with a size:\n{output}")
    return float(found[1]) * (GIB if found[2] == "G" else 2**20)


def capacity(options: argparse.Namespace) -> Iterator[Row]:
    """Peak memory against the printed figure: from random weights, then from that run's export."""
    for case in options.cases:
        name, tier = CAPACITY_CASES[case]
        keys = [
            f"memory.host={options.budget}",
            "export.at_end=true",
            *state_on(tier, options),
            *options.keys,
        ]
        with tempfile.TemporaryDirectory(dir=options.folder) as root:
            model = compare.config_path(name)
            for source in ("random", "safetensors"):
                folder = Path(root) / source
                folder.mkdir()
                run = compare.train_strata(folder, model, options, keys=keys)
                print(run.output, file=sys.stderr)
                printed = printed_bytes(run.output)
                yield {
                    "Model": name,
                    "State": tier,
                    "Weights": source,
                    "Printed GiB": f"{printed / GIB:.2f}",
                    "Peak GiB": f"{run.peak_bytes / GIB:.2f}",
                    "Peak over printed": f"{run.peak_bytes / printed - 1:+.1%}",
                    "First loss": f"{run.steps[0]['loss']:.3f}",  # lower the second time, on the same rows
                    "Last step, s": f"{run.steps[-1]['step_seconds']:.1f}",
                }
                model = folder / "run/model"


def qlora(options: argparse.Namespace) -> Iterator[Row]:
    """Peak memory and waiting of a large mixture in NF4, from random weights, with adapters on attention."""
    keys = [f"memory.host={options.budget}", "model.quantize=nf4", "model.lora.experts=false"]
    keys += [*state_on("auto", options), *options.keys]
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        run = compare.train_strata(Path(folder), compare.config_path(options.model), options, keys=keys)
    print(run.output, file=sys.stderr)
    seconds, tokens = steady([run], "step_seconds"), options.batch * options.length
    yield {
        "Model": options.model,
        "Tokens a step": tokens,
        "Printed GiB": f"{printed_bytes(run.output) / GIB:.2f}",
        "Peak GiB": f"{run.peak_bytes / GIB:.2f}",
        "tokens/s": speed_with_spread(tokens, seconds),
        "Waiting for the disk": f"{sum(steady([run], 'wait_disk_seconds')) / sum(seconds):.1%}",
    }


def run_trainer(trainer: str, options: argparse.Namespace) -> Measurement:
    if trainer == "strata":
        run = train_for_speed("nvme", options)
        return Measurement(steady([run], "step_seconds"), [run.peak_bytes])
    allocator, flags = DEEPSPEEDS[trainer]
    command = [options.python, str(compare.FOLDER / "deepspeed_nvme_peer.py"), *flags]
    command += [str(compare.config_path(options.model)), f"--folder={options.folder}"]
    command += [f"--{key}={getattr(options, key)}" for key in ("precision", "batch", "length")]
    command += [
        f"--port={compare.free_port()}",
        *([f"--threads={options.threads}"] if options.threads else []),
    ]
    # The lean run is for its memory, which peaks by the second step.
    steps, warmup_steps = (2, 1) if allocator == "default" else (options.steps, WARMUP_STEPS)
    return compare.run_peer([*command, f"--steps={steps}"], allocator, warmup_steps)


def deepspeed(options: argparse.Namespace) -> Iterator[Row]:
    """Speed and peak memory beside DeepSpeed ZeRO-3, both with all state on NVMe."""
    if options.trainers != ["strata"]:
        options.python = options.python or compare.make_python("deepspeed")
        # DeepSpeed builds its operators, on first use, with the ninja beside its Python.
        os.environ["PATH"] = f"{Path(options.python).parent}{os.pathsep}{os.environ['PATH']}"
    totals = {trainer: Measurement() for trainer in options.trainers}
    for number in range(1, options.rounds + 1):
        for trainer, total in totals.items():
            if trainer != "deepspeed-lean" or number == 1:
                run = run_trainer(trainer, options)
                total.add(run)
                print(f"round {number}, {trainer}: {run.describe()} {run.version}", file=sys.stderr)
    tokens = options.batch * options.length
    summaries = {trainer: compare.summarise(trainer, total, tokens) for trainer, total in totals.items()}
    for trainer, summary in summaries.items():
        row = {
            "Trainer": trainer,
            "tokens/s": speed_with_spread(tokens, summary["step_seconds"]),
            "Peak GiB": f"{summary['peak_bytes'] / GIB:.2f}",
        }
        if "strata" in summaries:
            for heading, key in (
                ("Strata's speed over it", "tokens_per_second"),
                ("Strata's memory", "peak_bytes"),
            ):
                row[heading] = (
                    "" if trainer == "strata" else f"{summaries['strata'][key] / summary[key]:.2f}×"
                )
        yield row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, dest="name")
    parsers = {}
    for measure in (curve, capacity, qlora, deepspeed):
        name = measure.__name__
        command = parsers[name] = commands.add_parser(name, help=measure.__doc__, description=measure.__doc__)
        compare.add_shared_arguments(command, batch=4, out=f"runs/benchmark-offload/{name}")
        command.add_argument("--folder", type=Path, help="on the disk to offload to; default: --out")
        command.add_argument("--threads", type=int, help="default: each trainer's own choice")
        command.add_argument("--keys", nargs="+", default=[], metavar="KEY=VALUE", help="for Strata's jobs")
        command.set_defaults(measure=measure, steps=4, model="gpt2-124m")
        if measure in (curve, deepspeed):
            command.add_argument(
                "--model", default="gpt2-124m", help="a name in benchmarks/models, or a config file"
            )
            command.add_argument("--recompute", default="none", choices=["none", "selective", "full"])
    parsers["curve"].add_argument(
        "--batches",
        nargs="+",
        type=int,
        default=[1, 2, 4, 8, 16],
        help="sequences in a step, in place of --batch",
    )
    parsers["capacity"].add_argument(
        "--cases", nargs="+", default=list(CAPACITY_CASES)[:3], choices=CAPACITY_CASES
    )
    for name in ("capacity", "qlora"):
        parsers[name].add_argument("--budget", default="4GiB", help="memory.host")
    parsers["qlora"].set_defaults(steps=3, batch=4, length=1024, model="qwen3-30b-a3b", budget="3900MiB")
    parsers["capacity"].set_defaults(steps=3, batch=1, length=256)
    trainers = ["strata", *DEEPSPEEDS]
    parsers["deepspeed"].add_argument("--trainers", nargs="+", default=trainers, choices=trainers)
    options = parser.parse_args()
    runs_strata = "strata" in getattr(options, "trainers", trainers)
    compare.check_shared_arguments(parsers[options.name], options, [options.model], runs_strata)
    options.folder = (options.folder or options.out).resolve()
    return options


def markdown(rows: list[Row], options: argparse.Namespace) -> str:
    machine = f"{compare.cpu_facts().get('model name', 'CPU')}, {len(os.sched_getaffinity(0))} cores"
    table = [list(rows[0]), ["--:"] * len(rows[0]), *(list(row.values()) for row in rows)]
    lines = [f"{machine}; sequences of {options.length} tokens in {options.precision}.", ""]
    return "\n".join([*lines, *(f"| {' | '.join(map(str, cells))} |" for cells in table)]) + "\n"


def main() -> None:
    options = parse_arguments()
    for folder in (options.out, options.folder):
        folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for row in options.measure(options):
        print(", ".join(f"{heading}: {cell}" for heading, cell in row.items()), file=sys.stderr)
        rows.append(row)
        (options.out / "results.json").write_text(
            json.dumps({"format_version": 1, "rows": rows}, indent=2) + "\n"
        )
        (options.out / "results.md").write_text(markdown(rows, options))
    print(markdown(rows, options), end="")


if __name__ == "__main__":
    main()
