#!/usr/bin/env python3
"""Compares `strata plan` with step times that others have published.

Each row of the CSV becomes a job with its whole layout given, and a cluster of catalogue cards. Each
Megatron A100 and llm-foundry row is then predicted again, with its card's rates fitted to the other rows
alone. Exits 1 if the mean error of those predictions is above 10%.
"""

import argparse
import csv
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MOST_MEAN_ERROR = 0.10
USUAL_GBPS = "3200"  # of an H100 node, where a source does not say
OLD_TRAINERS = ("megatron_sc21", "megatron_seqsel", "sailor")  # without fused attention or overlap
JUDGED = ("megatron_sc21", "megatron_seqsel", "llm_foundry")

# From the data sheets: dense bf16 TFLOP/s, and GB/s of memory.
PEAKS = {"H100-80GB": (989, 3350), "A100-80GB": (312, 2039), "A100-40GB": (312, 1555)}
# The sustained parts of those peaks that a fit may choose: for products, attention and memory.
GRID = [[part / 100 for part in range(first, end, 2)] for first, end in ((50, 92), (20, 62), (30, 92))]
MIDDLE = (0.7, 0.4, 0.6)

Row = dict[str, str]
Parts = tuple[float, ...]


@dataclass
class Result:
    row: Row
    published: float
    predicted: float

    @property
    def error(self) -> float:
        return self.predicted / self.published - 1


def published_seconds(row: Row) -> float:
    if row["step_seconds"]:
        return float(row["step_seconds"])
    if derived := re.search(r"derived_step_s=([\d.]+)", row["notes"]):
        return float(derived[1])
    return int(row["global_batch"]) * int(row["seq"]) / int(row["gpus"]) / float(row["tokens_per_s_per_gpu"])


def is_covered(row: Row) -> bool:
    """Whether the row says enough, and uses only what Strata and its catalogue have."""
    return (
        bool(row["micro_batch"]) and row["dtype"] != "fp8" and row["source"].startswith(JUDGED + OLD_TRAINERS)
    )


def make_job(row: Row) -> dict[str, Any]:
    config = {"model_type": "gpt2", "n_layer": int(row["layers"]), "n_embd": int(row["hidden"])}
    config |= {"n_head": int(row["heads"]), "n_inner": int(row["ffn"]), "vocab_size": int(row["vocab"])}
    config |= {"n_positions": int(row["seq"])}
    virtual = int(row["virtual_stages"] or 1)
    parallel: dict[str, Any] = {
        "zero": int(row["zero_stage"] or 0),
        "shard_group": 0,
        "sequence": row["seq_parallel"] == "1",
        "schedule": "interleaved" if virtual > 1 else "1f1b",
        "virtual_stages": virtual,
    }
    tensor, stages = int(row["tp"]), int(row["pp"])
    each = int(row["dp"]) * tensor
    if sizes := re.search(r"stage sizes ([\d/]+)", row["notes"]):
        # They count the embedding and the head.
        layers = [int(size) - (i == 0) - (i == stages - 1) for i, size in enumerate(sizes[1].split("/"))]
        parallel["stages"] = [
            {"layers": count, "tensor": tensor, "ranks": list(range(i * each, (i + 1) * each))}
            for i, count in enumerate(layers)
        ]
    else:
        parallel |= {"data": int(row["dp"]), "tensor": tensor, "pipeline": stages}
    offload = dict.fromkeys(("parameters", "gradients", "optimizer", "activations"), "device")
    return {
        "model": {"config": config},
        "data": {"sequence_length": int(row["seq"])},
        "train": {
            "global_batch": int(row["global_batch"]),
            "micro_batch": int(row["micro_batch"]),
            "precision": "bf16" if row["dtype"] in ("fp16", "bf16") else "fp32",
        },
        "parallel": parallel,
        "offload": offload | {"recompute": row["recompute"].split("_")[0] or "none"},
    }


def make_cluster(row: Row) -> dict[str, Any]:
    gpus = min(int(row["gpus_per_node"] or 8), int(row["gpus"]))
    node = {"gpus": gpus, "host_memory": "1TiB", "network": f"{row['inter_node_gbps'] or USUAL_GBPS}Gbit/s"}
    if placement := re.search(r"between replicas\) ([^;]+)", row["notes"]):
        nodes = [node | {"gpu": card} for card in re.split(r"[|+]", placement[1])]
    else:
        nodes = [node | {"gpu": row["gpu"], "count": int(row["gpus"]) // gpus}]
    is_new = not row["source"].startswith(OLD_TRAINERS)
    return {"nodes": nodes, "software": {"fused_attention": is_new, "overlap": is_new}}


def predict(row: Row, strata: Path, parts: Parts | None = None) -> float:
    described = make_cluster(row)
    if parts:
        teraflops, gigabytes = PEAKS[row["gpu"]]
        described["nodes"][0]["gpu"] = {
            "like": row["gpu"],
            "bf16": f"{parts[0] * teraflops}TFLOP/s",
            "bf16_attention": f"{parts[1] * teraflops}TFLOP/s",
            "memory_bandwidth": f"{parts[2] * gigabytes}GB/s",
        }
    with tempfile.TemporaryDirectory() as folder:
        job, cluster = Path(folder, "job.yaml"), Path(folder, "cluster.yaml")
        job.write_text(json.dumps(make_job(row)))
        cluster.write_text(json.dumps(described))
        done = subprocess.run(
            [strata, "plan", job, "--cluster", cluster, "--json"], capture_output=True, text=True, check=False
        )
    if done.returncode != 0:
        sys.exit(f"{row['source']} {row['model']}: {done.stderr}")
    return float(json.loads(done.stdout)["plans"][0]["step_seconds"])


def errors_by_parts(row: Row, strata: Path) -> dict[Parts, float]:
    """A step's time is nearly linear in the inverse of each rate, so four simulations give the whole grid."""
    middle = predict(row, strata, MIDDLE)
    slopes = []
    for which, part in enumerate(MIDDLE):
        slower = predict(row, strata, (*MIDDLE[:which], 0.8 * part, *MIDDLE[which + 1 :]))
        slopes.append((slower - middle) / (1 / (0.8 * part) - 1 / part))
    errors = {}
    for parts in itertools.product(*GRID):
        change = sum(
            slope * (1 / new - 1 / old) for slope, new, old in zip(slopes, parts, MIDDLE, strict=True)
        )
        errors[parts] = (middle + change) / published_seconds(row) - 1
    return errors


def best_parts(tables: list[dict[Parts, float]]) -> Parts:
    return min(tables[0], key=lambda parts: sum(table[parts] ** 2 for table in tables))


def held_out_errors(rows: list[Row], strata: Path) -> list[float]:
    errors = []
    for family in ("A100", "H100"):
        own = [row for row in rows if row["source"].startswith(JUDGED) and row["gpu"].startswith(family)]
        tables = [errors_by_parts(row, strata) for row in own]
        print(f"{family}, fitted to all {len(own)} rows: {best_parts(tables)}")
        for number, row in enumerate(own):
            parts = best_parts(tables[:number] + tables[number + 1 :])
            errors.append(abs(predict(row, strata, parts) / published_seconds(row) - 1))
    return errors


def layout_of(row: Row) -> str:
    return f"{row['dp']}x{row['tp']}x{row['pp']}"


def print_orders(results: list[Result]) -> None:
    """Layouts of one job on one cluster, fastest first."""
    rivals = defaultdict(list)
    for result in results:
        if result.row["source"].startswith("sailor"):
            rivals[result.row["gpu"], result.row["gpus"]].append(result)
    for (card, count), group in rivals.items():
        measured = [layout_of(each.row) for each in sorted(group, key=lambda each: each.published)]
        simulated = [layout_of(each.row) for each in sorted(group, key=lambda each: each.predicted)]
        if len(group) > 1:
            verdict = "the same" if measured == simulated else " < ".join(simulated)
            print(f"{count} {card}: measured {' < '.join(measured)}; simulated {verdict}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="the published runs")
    parser.add_argument("--strata", type=Path, default=ROOT / "build/release/bin/strata")
    arguments = parser.parse_args()
    with arguments.csv.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if is_covered(row)]

    results = []
    print("| Source | Model | Cards | Data x tensor x pipeline | Published s | Simulated s | Error |")
    print("|---|---|---|---|--:|--:|--:|")
    for row in rows:
        result = Result(row, published_seconds(row), predict(row, arguments.strata))
        results.append(result)
        print(
            f"| {row['source']} | {row['model']} | {row['gpus']} {row['gpu']} | {layout_of(row)} "
            f"| {result.published:.2f} | {result.predicted:.2f} | {result.error:+.1%} |"
        )
    print()
    for source in dict.fromkeys(result.row["source"] for result in results):
        errors = [abs(result.error) for result in results if result.row["source"] == source]
        print(
            f"{source}: {len(errors)} rows, mean error {statistics.mean(errors):.1%}, worst {max(errors):.1%}"
        )
    print_orders(results)
    errors = held_out_errors(rows, arguments.strata)
    print(f"Each left out of the fit: mean error {statistics.mean(errors):.1%}, worst {max(errors):.1%}")
    return 0 if statistics.mean(errors) <= MOST_MEAN_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
