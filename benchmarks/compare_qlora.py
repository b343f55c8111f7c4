#!/usr/bin/env python3
"""Trains adapters over NF4 weights on the CPU, beside plain LoRA and beside PEFT with bitsandbytes.

Each run is a fresh process, and the trainers take turns. The first two steps of a run are warm-up, and speed
is the median of the other steps of all rounds.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import compare
from compare import WARMUP_STEPS, Measurement
from compare_offload import speed_with_spread

NAMES = {"qlora": "Strata, QLoRA", "lora": "Strata, LoRA"}
NAMES |= {peer: f"PEFT with bitsandbytes, {peer.split('-')[0]}" for peer in ("eager-huge", "compiled-huge")}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    compare.add_shared_arguments(parser, batch=4, out="runs/benchmark-qlora")
    parser.add_argument(
        "--models", nargs="+", default=["smollm2-135m"], help="names in benchmarks/models, or config files"
    )
    parser.add_argument("--peers", nargs="*", default=list(NAMES)[2:], choices=list(NAMES)[2:])
    parser.set_defaults(threads=None, lora=16)
    options = parser.parse_args()
    compare.check_shared_arguments(parser, options, options.models, runs_strata=True)
    return options


def rows_for(model: str, options: argparse.Namespace) -> list[str]:
    config, bits = compare.config_path(model), ""
    totals = {trainer: Measurement() for trainer in ("qlora", "lora", *options.peers)}
    for number in range(1, options.rounds + 1):
        for trainer, total in totals.items():
            if trainer in options.peers:
                run = compare.run_pytorch(trainer, config, options, ["--nf4"])
            else:
                keys = [f"model.lora.rank={options.lora}", *["model.quantize=nf4"] * (trainer == "qlora")]
                with tempfile.TemporaryDirectory() as folder:
                    done = compare.train_strata(Path(folder), config, options, keys=keys)
                run = Measurement(
                    [step["step_seconds"] for step in done.steps[WARMUP_STEPS:]], [done.peak_bytes]
                )
                bits = bits or re.findall(r"NF4, at ([\d.]+) bits", done.output)[0]
            total.add(run)
            print(f"{model}, round {number}, {trainer}: {run.describe()} {run.version}", file=sys.stderr)

    tokens = options.batch * options.length
    ours = compare.summarise("strata", totals["qlora"], tokens)["tokens_per_second"]
    rows = []
    for trainer, total in totals.items():
        summary = compare.summarise(trainer if trainer in options.peers else "strata", total, tokens)
        name = NAMES[trainer] + f" at {bits} bits" * (trainer == "qlora")
        ratio = f"{ours / summary['tokens_per_second']:.2f}×" * (trainer != "qlora")
        speed = speed_with_spread(tokens, total.step_seconds)
        rows.append(f"| {model} | {name} | {speed} | {ratio} | {summary['peak_bytes'] / 2**30:.2f} |")
    return rows


def main() -> None:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.peers and not options.python:
        options.python = compare.make_python("bitsandbytes")
    setting = f"{options.batch} × {options.length} tokens a step in {options.precision}"
    lines = [f"{compare.cpu_facts().get('model name', 'CPU')}; {setting}.", ""]
    lines += ["| Model | Trainer | tokens/s | QLoRA's speed over it | Peak GiB |", "|---|---|--:|--:|--:|"]
    lines += [row for model in options.models for row in rows_for(model, options)]
    (options.out / "results.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
