#!/usr/bin/env python3
"""Fine-tunes a model on a text, plainly and with each way of using fewer bits, and compares held-out losses.

All runs start from the same weights and see the same batches. `transport` runs on two ranks of one thread,
and is compared with a plain run on the same two. "Gain kept" is a run's fall in loss from step 0, over the
plain run's.
"""

import argparse
import json
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from compare import FOLDER, native_precision, run_process
from compare_ranks import DATA, MPIRUN


@dataclass(frozen=True)
class Variant:
    key: str
    on_two_ranks: bool = False


VARIANTS = {
    "state": Variant("optimizer.state=int8"),
    "fp8": Variant("train.precision=fp8"),
    "transport": Variant("parallel.transport=int8", on_two_ranks=True),
}
LIMIT = 1.01  # of a held-out loss over the plain run's


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="to train on; a part of it is held out")
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a folder or a Hub id")
    parser.add_argument("--strata", type=Path, default=FOLDER.parent / "build/release/bin/strata")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--held-out", type=float, default=0.05, help="the part of the text")
    parser.add_argument("--precision", default=native_precision(), choices=["fp32", "bf16"])
    options = parser.parse_args()
    if options.steps < 1 or options.batch < 2:
        parser.error("--steps must be at least 1, and --batch at least 2")
    if not options.strata.is_file() or not options.text.is_file():
        parser.error(f"{options.strata} or {options.text} does not exist. Run scripts/build, or name others")
    if "transport" in options.variants and not shutil.which(MPIRUN[0]):
        parser.error("mpirun is missing. Install it, or leave transport out of --variants")
    return options


def train(options: argparse.Namespace, on_two_ranks: bool, *keys: str) -> tuple[float, float]:
    """Gives the held-out loss before the first step and after the last."""
    model = Path(options.model)
    job = {
        "output": "run",
        "device": "cpu",
        "model": {"from": str(model.resolve()) if model.is_dir() else options.model},
        "data": {
            "train": str(options.text.resolve()),
            "eval_fraction": options.held_out,
            "sequence_length": options.length,
        },
        "train": {"steps": options.steps, "global_batch": options.batch, "precision": options.precision},
        "optimizer": {"lr": options.lr, "schedule": "cosine", "warmup_steps": options.steps // 30},
        "checkpoint": {"every": 0},
        "export": {"at_end": False},
    }
    print(" ".join(keys) or "plain", "on two ranks" if on_two_ranks else "", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.yaml").write_text(json.dumps(job))  # JSON is YAML
        command = [str(options.strata.resolve()), "train", str(folder / "job.yaml"), *keys]
        run_process([*MPIRUN, *command, *DATA, "threads=1"] if on_two_ranks else command, {})
        losses = [json.loads(line)["loss"] for line in (folder / "run/eval.jsonl").read_text().splitlines()]
    return losses[0], losses[-1]


def main() -> None:
    options = parse_arguments()
    print(f"{options.model}, {options.steps} steps of {options.batch} x {options.length} tokens.\n")
    print("| Run | Ranks | Loss at step 0 | At the end | Over the plain run's | Gain kept |")
    print("|---|--:|--:|--:|--:|--:|")
    missed = []
    for on_two_ranks in (False, True):
        keys = [
            VARIANTS[name].key for name in options.variants if VARIANTS[name].on_two_ranks == on_two_ranks
        ]
        if not keys:
            continue
        ranks = 2 if on_two_ranks else 1
        start, plain = train(options, on_two_ranks)
        print(f"| plain, in {options.precision} | {ranks} | {start:.4f} | {plain:.4f} | | |", flush=True)
        for key in keys:
            first, last = train(options, on_two_ranks, key)
            kept = f"{(start - last) / (start - plain):.1%}" if plain < start else "no gain"
            print(
                f"| `{key}` | {ranks} | {first:.4f} | {last:.4f} | {last / plain:.4f} | {kept} |", flush=True
            )
            if not last <= LIMIT * plain:
                missed.append(key)
    if missed:
        sys.exit(f"Over {LIMIT} times the plain run's loss: {', '.join(missed)}")


if __name__ == "__main__":
    main()
