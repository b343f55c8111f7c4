#!/usr/bin/env python3
"""Trains the same models in Strata and in PyTorch, in turn, and compares speed and peak memory on the CPU.

Each run is a fresh process. Its first two steps are warm-up, and speed is the median of the other steps of
all rounds. PyTorch runs in every round with glibc's allocator tuned, and compiled also on huge pages
and with jemalloc. With the default allocator, slower but leaner, each mode runs once for two steps, and the
second is timed.
"""

import argparse
import ctypes.util
import json
import os
import platform
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "strata" / "benchmarks"
MODELS = ["gpt2-124m", "smollm2-135m"]
TRAINERS = [
    "strata",
    "eager-tuned",
    "eager-huge",
    "compiled-tuned",
    "compiled-huge",
    "compiled-jemalloc",
    "eager-default",
    "compiled-default",
]
WARMUP_STEPS = 2  # PyTorch's heap still grows in the second, its first with optimizer state

# The last two keep freed memory, so that PyTorch does not fault its pages in again at every step.
ALLOCATORS = {
    "default": {},
    "tuned": {
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": "16000000000",
        "MALLOC_TOP_PAD_": "268435456",
    },
    "jemalloc": {
        "LD_PRELOAD": "libjemalloc.so.2",
        "MALLOC_CONF": "oversize_threshold:1,background_thread:true,metadata_thp:auto,thp:always,"
        "dirty_decay_ms:-1,muzzy_decay_ms:-1",
    },
}
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # for all that glibc allocates
ALLOCATORS["huge"] = ALLOCATORS["tuned"] | HUGE_PAGES
ALLOCATOR_KEYS = {key for variables in ALLOCATORS.values() for key in variables}


@dataclass
class Measurement:
    """All runs of one trainer on one model."""

    step_seconds: list[float] = field(default_factory=list)  # steady steps only
    peak_bytes: list[int] = field(default_factory=list)
    version: str = ""
    flops_per_token: float = 0  # as Strata counts them

    def add(self, run: "Measurement") -> None:
        self.step_seconds += run.step_seconds
        self.peak_bytes += run.peak_bytes
        self.version, self.flops_per_token = run.version, run.flops_per_token

    def describe(self) -> str:
        return ", ".join(f"{value:.2f}" for value in self.step_seconds) + " s a step"


@dataclass
class Training:
    """One run of Strata."""

    steps: list[dict[str, Any]]  # the lines of metrics.jsonl
    peak_bytes: int
    output: str
    launched: float  # Unix time


def cpu_facts() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def native_precision() -> str:
    facts = cpu_facts()
    flags = facts.get("flags", facts.get("Features", "")).split()
    return "bf16" if {"avx512_bf16", "amx_bf16", "bf16"} & set(flags) else "fp32"


def add_shared_arguments(parser: argparse.ArgumentParser, batch: int, out: str) -> None:
    parser.add_argument("--strata", type=Path, default=FOLDER.parent / "build/release/bin/strata")
    parser.add_argument("--python", help=f"a Python with the peers; default: made in {CACHE}")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5, help="steps in a run, warm-up included")
    parser.add_argument("--batch", type=int, default=batch, help="sequences in a step")
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default=native_precision())
    parser.add_argument(
        "--out", type=Path, default=FOLDER.parent / out, help="gets results.md and results.json"
    )


def check_shared_arguments(
    parser: argparse.ArgumentParser, options: argparse.Namespace, models: list[str], runs_strata: bool
) -> None:
    if options.steps <= WARMUP_STEPS or options.rounds < 1:
        parser.error(f"--steps must be at least {WARMUP_STEPS + 1}, and --rounds at least 1")
    if runs_strata and not options.strata.is_file():
        parser.error(f"{options.strata} does not exist. Run scripts/build, or pass --strata")
    for model in models:
        if not config_path(model).is_file():
            parser.error(f"{model} is neither a config file nor one of {', '.join(MODELS)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shared_arguments(parser, batch=4, out="runs/benchmark")
    parser.add_argument(
        "--models", nargs="+", default=MODELS, help="names in benchmarks/models, or paths of config files"
    )
    parser.add_argument("--trainers", nargs="+", default=TRAINERS, choices=TRAINERS)
    parser.add_argument("--threads", type=int, help="default: each trainer's own choice")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters, and in PyTorch with PEFT")
    options = parser.parse_args()
    check_shared_arguments(parser, options, options.models, "strata" in options.trainers)
    if "compiled-jemalloc" in options.trainers and not ctypes.util.find_library("jemalloc"):
        parser.error("jemalloc is missing. Install libjemalloc2, or leave it out of --trainers")
    return options


def config_path(model: str) -> Path:
    bundled = FOLDER / "models" / f"{model}.json"
    return bundled if bundled.is_file() else Path(model).resolve()


def make_python(*more_packages: str) -> str:
    environment = CACHE / "venv"
    python = str(environment / "bin/python")
    if not (environment / "bin/pip").exists():
        print(f"Installing PyTorch and transformers into {environment}", file=sys.stderr)
        if subprocess.run([sys.executable, "-m", "venv", environment], check=False).returncode != 0:
            sys.exit("Could not make a virtual environment. Install python3-venv, or pass --python.")
    install = [python, "-m", "pip", "install", "--quiet", "-r", str(FOLDER / "requirements.txt")]
    if subprocess.run([*install, *more_packages], check=False).returncode != 0:
        sys.exit("Could not install PyTorch and transformers. Pass --python to use a Python that has them.")
    return python


def run_process(command: list[str], variables: dict[str, str]) -> tuple[str, int]:
    """Gives the standard output and the peak resident bytes."""
    environment = {key: value for key, value in os.environ.items() if key not in ALLOCATOR_KEYS} | variables
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            sys.exit(f"{' '.join(command)} ended with status {process.returncode}:\n{errors.read()}")
        return output.read(), usage.ru_maxrss * 1024


def write_job(folder: Path, model: Path, options: argparse.Namespace) -> Path:
    """A job on random token ids. `model` is a config file, or a folder with weights."""
    config = model / "config.json" if model.is_dir() else model
    vocabulary = range(json.loads(config.read_text())["vocab_size"])
    chance = random.Random(0)
    rows = (chance.choices(vocabulary, k=options.length) for _ in range(options.steps * options.batch))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    job = {
        "output": "run",
        "device": "cpu",
        "threads": options.threads or "auto",
        "model": {"from" if model.is_dir() else "config": str(model)},
        "data": {"train": "rows.jsonl", "sequence_length": options.length, "packing": False},
        "train": {"steps": options.steps, "global_batch": options.batch, "precision": options.precision},
        "optimizer": {"schedule": "constant"},
        "checkpoint": {"every": 0},
        "export": {"at_end": False},
    }
    (folder / "job.yaml").write_text(json.dumps(job))  # JSON is YAML
    return folder / "job.yaml"


def train_strata(
    folder: Path,
    model: Path,
    options: argparse.Namespace,
    launcher: Sequence[str] = (),
    keys: Sequence[str] = (),
) -> Training:
    """Trains in folder/run."""
    job = write_job(folder, model, options)
    launched = time.time()
    output, peak_bytes = run_process([*launcher, str(options.strata.resolve()), "train", str(job), *keys], {})
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    if len(steps) != options.steps or any(step["skipped"] for step in steps):
        sys.exit("Strata skipped a step, so its times would not be those of training.")
    return Training(steps, peak_bytes, output, launched)


def run_strata(
    config: Path, options: argparse.Namespace, launcher: Sequence[str] = (), keys: Sequence[str] = ()
) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        run = train_strata(Path(folder), config, options, launcher, keys)
    seconds = [step["step_seconds"] for step in run.steps[WARMUP_STEPS:]]
    flops = run.steps[-1]["flops_per_second"] / run.steps[-1]["tokens_per_second"]
    return Measurement(seconds, [run.peak_bytes], flops_per_token=flops)


def run_pytorch(
    trainer: str, config: Path, options: argparse.Namespace, flags: Sequence[str] = ()
) -> Measurement:
    allocator = trainer.split("-")[1]
    tuned = allocator != "default"
    command = [options.python, str(FOLDER / "pytorch_peer.py"), str(config), *flags]
    command += [f"--precision={options.precision}", f"--steps={options.steps if tuned else 2}"]
    command += [f"--micro-batch={options.batch}", f"--length={options.length}"]
    command += ["--compile"] if trainer.startswith("compiled") else []
    command += [f"--threads={options.threads}"] if options.threads else []
    command += [f"--lora={options.lora}"] if options.lora else []
    return run_peer(command, allocator, WARMUP_STEPS if tuned else 1)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def run_peer(command: list[str], allocator: str, warmup_steps: int) -> Measurement:
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(CACHE / "inductor"))
    }
    output, peak_bytes = run_process(command, variables | ALLOCATORS[allocator])
    result = json.loads(next(line for line in output.splitlines() if line.startswith('{"step_seconds"')))
    version = f"torch {result['torch']}, transformers {result['transformers']}"
    return Measurement(result["step_seconds"][warmup_steps:], [peak_bytes], version)


def measure(model: str, options: argparse.Namespace) -> dict[str, Measurement]:
    totals = {trainer: Measurement() for trainer in options.trainers}
    config = config_path(model)
    keys = [f"model.lora.rank={options.lora}"] if options.lora else []
    for number in range(1, options.rounds + 1):
        for trainer, total in totals.items():
            if trainer.endswith("default") and number > 1:
                continue
            try:
                run = (
                    run_strata(config, options, keys=keys)
                    if trainer == "strata"
                    else run_pytorch(trainer, config, options)
                )
            except SystemExit as failure:
                if trainer == "strata":
                    raise
                print(
                    f"{model}, round {number}, {trainer} failed, and is left out: {failure}", file=sys.stderr
                )
                continue
            total.add(run)
            print(f"{model}, round {number}, {trainer}: {run.describe()}", file=sys.stderr)
    return {trainer: total for trainer, total in totals.items() if total.step_seconds}


def summarise(trainer: str, measurement: Measurement, tokens: int) -> dict[str, Any]:
    # A run that had to compile peaks higher, so PyTorch is credited with its leanest run.
    peak_bytes = max(measurement.peak_bytes) if trainer == "strata" else min(measurement.peak_bytes)
    return {
        "tokens_per_second": tokens / statistics.median(measurement.step_seconds),
        "peak_bytes": peak_bytes,
        "step_seconds": measurement.step_seconds,
        "version": measurement.version,
        "flops_per_token": measurement.flops_per_token,
    }


def markdown(report: dict[str, Any]) -> str:
    tokens = report["batch"] * report["length"]
    versions = {row["version"] for rows in report["models"].values() for row in rows.values()} - {""}
    setting = f"{report['batch']} × {report['length']} tokens a step in {report['precision']}"
    setting += f", LoRA of rank {report['lora']}" if report["lora"] else ""
    lines = ["; ".join([f"{report['cpu']}, {report['cores']} cores", setting, *sorted(versions)]) + ".", ""]
    lines += ["| Model | Trainer | tokens/s | Slowest to fastest step | Peak GiB |", "|---|---|--:|--:|--:|"]
    verdicts = []
    for model, rows in report["models"].items():
        for trainer, row in rows.items():
            name = "Strata" if trainer == "strata" else f"PyTorch {trainer.replace('-', ', ')} allocator"
            spread = f"{tokens / max(row['step_seconds']):.0f} to {tokens / min(row['step_seconds']):.0f}"
            speed, peak = row["tokens_per_second"], row["peak_bytes"] / 2**30
            lines.append(f"| {model} | {name} | {speed:.0f} | {spread} | {peak:.2f} |")
        peers = [row for trainer, row in rows.items() if trainer != "strata"]
        if peers and "strata" in rows:
            speed = rows["strata"]["tokens_per_second"] / max(row["tokens_per_second"] for row in peers)
            memory = rows["strata"]["peak_bytes"] / min(row["peak_bytes"] for row in peers)
            verdicts.append(
                f"- {model}: Strata has {speed:.2f}× the speed of the fastest PyTorch "
                f"and {memory:.2f}× the memory of the leanest."
            )
    return "\n".join([*lines, "", *verdicts]).rstrip() + "\n"


def main() -> None:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    if not options.python and options.trainers != ["strata"]:
        options.python = make_python()
    report: dict[str, Any] = {
        "format_version": 1,
        "cpu": cpu_facts().get("model name", platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        **{
            key: getattr(options, key)
            for key in ("batch", "length", "precision", "threads", "rounds", "lora")
        },
        "models": {},
    }
    for model in options.models:
        report["models"][model] = {
            trainer: summarise(trainer, measurement, options.batch * options.length)
            for trainer, measurement in measure(model, options).items()
        }
        (options.out / "results.json").write_text(json.dumps(report, indent=2) + "\n")
        (options.out / "results.md").write_text(markdown(report))
    print(markdown(report), end="")


if __name__ == "__main__":
    main()
