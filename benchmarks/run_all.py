#!/usr/bin/env python3
"""Runs every comparison of Strata with its peers and with the machine's limits, and writes their tables.

It needs the programs that scripts/test builds, fio, libjemalloc2, and a machine with nothing else to do. On
two cores all parts take a few hours. Each table goes to OUT/NAME.md as it is made.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import compare
import pages
from compare_checkpoints import fio_seconds

Tables = Iterator[tuple[str, str]]  # each with its name

PROGRAMS = compare.FOLDER.parent / "build/release/bin"
MODEL_NAMES = {
    "gpt2-124m": "GPT-2 124M",
    "smollm2-135m": "SmolLM2-135M",
    "qwen2.5-0.5b": "Qwen2.5-0.5B",
    "qwen3.5-107m": "Qwen3.5 shape, 107M",
    "gemma3-270m": "Gemma 3 270M",
}
# A model, the sequences in a step, and their length.
CASES = [
    ("gpt2-124m", 4, 512),
    ("smollm2-135m", 4, 512),
    ("qwen2.5-0.5b", 4, 512),
    ("smollm2-135m", 1, 4096),
    ("qwen3.5-107m", 4, 512),
    ("gemma3-270m", 4, 512),
]
PRECISIONS = ["bf16", "fp32"]
TRAINERS = ["strata", "eager-huge", "compiled-tuned", "compiled-huge", "compiled-jemalloc"]


def table(headings: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    rule = "|" + "---|" * text_columns + "--:|" * (len(headings) - text_columns)
    head, *body = (f"| {' | '.join(cells)} |" for cells in [headings, *rows])
    return "\n".join([head, rule, *body]) + "\n"


def output_of(*command: object) -> str:
    words = list(map(str, command))
    print(f"$ {shlex.join(words)}", file=sys.stderr, flush=True)
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure_limits() -> dict[str, Any]:
    return dict(json.loads(output_of(PROGRAMS / "machine_limits")))


@dataclass
class Bench:
    options: argparse.Namespace
    limits: dict[str, Any]
    failed: list[str] = field(default_factory=list)

    @property
    def native(self) -> str:
        return "bf16" if self.limits["has_bf16"] else "fp32"

    def arithmetic(self, precision: str) -> str:
        """How products are computed. Each way has its own table."""
        device = self.limits["device"]
        if precision == "fp32" or device.endswith("with bf16"):
            return precision
        return "amx" if "AMX" in device else "widened"

    def machine(self) -> str:
        facts, cores = compare.cpu_facts(), len(os.sched_getaffinity(0))
        name = self.options.processor or facts.get("model name", "a CPU")
        return f"{cores} cores of {name} with {self.limits['device'].split(', ')[-1]}"

    def python(self, *packages: str) -> str:
        return f"--python={self.options.python or compare.make_python(*packages)}"

    def sampling(self) -> list[str]:
        return [f"--rounds={self.options.rounds}", f"--steps={self.options.steps}"]

    def script(self, name: str, *arguments: object) -> str:
        """Its output, under a line that names the machine. A script's own line loses its start to that."""
        text = output_of(sys.executable, compare.FOLDER / name, *arguments)
        first, _, rest = text.partition("\n")
        if first.startswith(compare.cpu_facts().get("model name", "CPU")):
            return f"{self.machine()}{first[first.index(';') :] if ';' in first else '.'}\n{rest}"
        return f"{self.machine()}.\n\n{text}"


def limits(bench: Bench) -> Tables:
    with tempfile.TemporaryDirectory(dir=bench.options.out) as folder:
        disk = {way: 2**30 / fio_seconds(Path(folder) / "fio", way, 2**30) for way in ("write", "read")}
    rows = [
        [f"multiply-adds in {precision}{which}", f"{bench.limits[precision + key] / 1e9:,.0f} GFLOP/s"]
        for precision in sorted({"fp32", bench.native})
        for which, key in (("", ""), (", in the slowest tenth of the rounds", "_slow"))
    ]
    rows.append(["memory, in `y += x`", f"{bench.limits['memory'] / 1e9:.0f} GB/s"])
    rows += [[f"the disk's direct {way}s, by `fio`", f"{rate / 1e9:.1f} GB/s"] for way, rate in disk.items()]
    yield "limits", f"{bench.machine()}.\n\n{table(['Limit', 'Measured'], rows)}"


def training(bench: Bench) -> Tables:
    """bf16 is left out where the processor lacks it, as no trainer would use it there."""
    options = bench.options
    for precision in sorted({"fp32", bench.native} & set(options.precisions)):
        rows, version = [], ""
        for model, batch, length in CASES:
            out = options.out / f"{model}-{batch}x{length}-{precision}"
            before = measure_limits()[precision]
            arguments = [f"--batch={batch}", f"--length={length}", f"--precision={precision}", f"--out={out}"]
            arguments += ["--models", model, "--trainers", *options.trainers, *bench.sampling()]
            try:
                bench.script("compare.py", bench.python(), *arguments)
            except subprocess.CalledProcessError:
                bench.failed.append(out.name)
                continue
            peak = max(before, measure_limits()[precision])
            peers = json.loads((out / "results.json").read_text())["models"][model]
            ours = peers.pop("strata")
            if len(peers) < len(options.peers):
                bench.failed.append(f"a peer in {out.name}")
            if not peers:
                continue
            name, best = max(peers.items(), key=lambda peer: peer[1]["tokens_per_second"])
            speed, version = ours["tokens_per_second"], best["version"]
            rows.append([MODEL_NAMES[model], f"{batch} × {length:,}", name.replace("-", ", ")])
            rows[-1] += [f"{best['tokens_per_second']:.0f}", f"**{speed:.0f}**"]
            rows[-1] += [
                f"{speed / best['tokens_per_second']:.2f}×",
                f"{speed * ours['flops_per_token'] / peak:.0%}",
            ]
            rows[-1] += [f"{each['peak_bytes'] / 2**30:.2f}" for each in (best, ours)]
        headings = ["Model", "Tokens", "Fastest PyTorch", "Its tokens/s", "Strata's", "Ratio", "Of the peak"]
        timed = options.rounds * (options.steps - compare.WARMUP_STEPS)
        line = f"{bench.machine()}; {version}; {timed} timed step{'s' * (timed != 1)} of each trainer."
        headings += ["Its GiB", "Strata's GiB"]
        yield f"training-{bench.arithmetic(precision)}", f"{line}\n\n{table(headings, rows, 3)}"


def kernels(bench: Bench) -> Tables:
    """Each kind of kernel in a steady step of GPT-2 124M, against the peak or against memory."""
    job = argparse.Namespace(steps=4, batch=4, length=512, threads=None, precision=bench.native)
    with tempfile.TemporaryDirectory() as folder:
        path = compare.write_job(Path(folder), compare.config_path("gpt2-124m"), job)
        printed = output_of(PROGRAMS / "kernel_times", path)
    *launches, step = (list(row.values()) for row in pages.rows_of(printed))
    milliseconds: dict[str, float] = defaultdict(float)
    at_limit: dict[str, float] = defaultdict(float)
    bounds = {"GFLOP/s": ("the peak", bench.limits[bench.native]), "GB/s": ("memory", bench.limits["memory"])}
    bound_of = {}
    for kernel, _, time, _, rate in launches:
        name = f"`{kernel.split()[0]}`" if rate else "all else"
        milliseconds[name] += float(time)
        if rate:
            bound_of[name], limit = bounds[rate.split()[1]]
            at_limit[name] += float(time) * float(rate.split()[0]) * 1e9 / limit
    rows = [
        [
            name,
            bound_of.get(name, ""),
            f"{time:.0f}",
            f"{time / float(step[2]):.1%}",
            f"{at_limit[name] / time:.0%}" if name in bound_of else "",
        ]
        for name, time in sorted(milliseconds.items(), key=lambda pair: -pair[1])
    ]
    headings = ["Kernel", "Its limit", "ms a step", "Of the step", "Of its limit"]
    yield "kernels", f"{bench.machine()}; in {bench.native}.\n\n{table(headings, rows, 2)}"


def start(bench: Bench) -> Tables:
    yield "start", bench.script("compare_start.py", bench.python(), f"--out={bench.options.out / 'start'}")


def lora(bench: Bench) -> Tables:
    arguments = ["--lora=16", "--trainers", *bench.options.trainers, f"--out={bench.options.out / 'lora'}"]
    yield "lora", bench.script("compare.py", bench.python(), *arguments, *bench.sampling())


def qlora(bench: Bench) -> Tables:
    arguments = [bench.python("bitsandbytes"), f"--out={bench.options.out / 'qlora'}", *bench.sampling()]
    yield "qlora", bench.script("compare_qlora.py", *arguments)
    yield "qlora-recipes", output_of(sys.executable, compare.FOLDER / "planner_qlora.py")


def ranks(bench: Bench) -> Tables:
    out = f"--out={bench.options.out / 'ranks'}"
    yield "ranks", bench.script("compare_ranks.py", bench.python("deepspeed"), out, *bench.sampling())


def transport(bench: Bench) -> Tables:
    yield "transport", bench.script("compare_transport.py", f"--out={bench.options.out / 'transport'}")


def replanning(bench: Bench) -> Tables:
    yield "replanning", bench.script("replanning.py", f"--out={bench.options.out / 'replanning'}")


def offload(bench: Bench) -> Tables:
    for name, more in (("curve", bench.sampling()), ("deepspeed", bench.sampling()), ("capacity", [])):
        arguments = [name, bench.python("deepspeed"), f"--out={bench.options.out / name}", *more]
        yield f"offload-{name}", bench.script("compare_offload.py", *arguments)


def store(bench: Bench) -> Tables:
    yield "store", bench.script("compare_store.py", bench.options.out, "--engines", "io_uring", "libaio")


def update(bench: Bench) -> Tables:
    yield "update", bench.script("update_pass.py", bench.python("deepspeed", "ninja"))


def checkpoints(bench: Bench) -> Tables:
    arguments = [bench.python(), f"--folder={bench.options.out}", "--steps=7"]
    yield "checkpoints", bench.script("compare_checkpoints.py", *arguments)


def loading(bench: Bench) -> Tables:
    yield "loading", bench.script("loading.py")


def scale(bench: Bench) -> Tables:
    yield "per-rank", output_of(sys.executable, compare.FOLDER / "count_per_rank.py")


def tokenizing(bench: Bench) -> Tables:
    python = bench.python().removeprefix("--python=")
    script = [python, compare.FOLDER / "tokenizing.py", bench.options.text, "--peer=50"]
    yield "tokenizing", f"{bench.machine()}.\n\n{output_of(*script)}"


PARTS: dict[str, Callable[[Bench], Tables]] = {
    part.__name__: part
    for part in (
        limits,
        training,
        kernels,
        start,
        lora,
        qlora,
        ranks,
        transport,
        replanning,
        offload,
        store,
        update,
        checkpoints,
        loading,
        scale,
        tokenizing,
    )
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument(
        "--publish", action="store_true", help="rewrite the docs' marked tables, and the chart"
    )
    parser.add_argument(
        "--out", type=Path, default=compare.FOLDER.parent / "runs/benchmarks", help="on the disk to time"
    )
    parser.add_argument("--python", help=f"a Python with the peers; default: made in {compare.CACHE}")
    parser.add_argument("--processor", help="its name, where /proc/cpuinfo is vague")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5, help="in a run, with two of warm-up")
    parser.add_argument("--peers", nargs="+", default=TRAINERS[1:], choices=compare.TRAINERS[1:])
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS, help="of training")
    parser.add_argument("--text", type=Path, default=compare.FOLDER.parent / "LICENSE", help="to tokenize")
    options = parser.parse_args()
    if not (PROGRAMS / "machine_limits").is_file():
        parser.error(f"{PROGRAMS / 'machine_limits'} does not exist. Run scripts/test, which builds it")
    if not shutil.which("fio") and {"limits", "store", "checkpoints"} & set(options.parts):
        parser.error("fio is missing. Install it")
    options.out, options.trainers = options.out.resolve(), ["strata", *options.peers]
    return options


def main() -> int:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    bench = Bench(options, measure_limits())
    for part in options.parts:
        bench.limits = measure_limits()
        try:
            for name, text in PARTS[part](bench):
                print(f"## {name}\n\n{text}", flush=True)
                (options.out / f"{name}.md").write_text(text)
                if options.publish and not pages.publish(name, text):
                    print(f"No page marks a table called {name}.", file=sys.stderr)
        except (subprocess.CalledProcessError, SystemExit) as error:
            print(error, file=sys.stderr)
            bench.failed.append(part)
    if options.publish:
        pages.redraw()
    if bench.failed:
        print(f"These failed: {', '.join(bench.failed)}", file=sys.stderr)
    return 1 if bench.failed else 0


if __name__ == "__main__":
    sys.exit(main())
