#!/usr/bin/env python3
"""Measures the planner's search. docs/planner.md explains both parts. Exits 1 if a limit is passed."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MOST_BYTES = 1 << 30
MOST_GAIN = 1.03

# Billions of parameters: width, hidden width, layers, heads, key/value heads, and whether the head is tied.
MODELS = {
    1: (2048, 8192, 16, 32, 8, True),
    3: (3072, 8192, 28, 24, 8, True),
    8: (4096, 14336, 32, 32, 8, False),
    32: (5120, 25600, 64, 64, 8, False),
    70: (8192, 28672, 80, 64, 8, False),
    405: (16384, 53248, 126, 128, 8, False),
}
SERVER_CARDS = {"H100-80GB": 80, "H200-141GB": 141, "A100-80GB": 80, "A100-40GB": 40, "L40S": 45}
DESK_CARDS = {"RTX-4090": 24, "RTX-3090": 24, "RTX-A6000": 48, "L4": 22}
NVME = {"read": "7GB/s", "write": "5GB/s"}

KEYS: dict[str, list[int] | list[str]] = {
    "parallel.data": [1, 2, 4, 8],
    "parallel.tensor": [1, 2, 4, 8],
    "parallel.pipeline": [1, 2, 4, 8],
    "parallel.zero": [0, 1, 2, 3],
    "parallel.shard_group": [8],
    "parallel.sequence": ["false"],
    "parallel.schedule": ["1f1b", "interleaved", "zero-bubble", "layer-major", "round-robin"],
    "parallel.virtual_stages": [2],
    "parallel.wave": [4],
    "train.micro_batch": [1, 2, 4],
    "offload.recompute": ["none", "selective", "full"],
    "offload.parameters": ["device"],
    "offload.gradients": ["device"],
    "offload.optimizer": ["device", "host"],
    "offload.activations": ["device"],
}


@dataclass
class Case:
    name: str
    job: dict[str, Any]
    nodes: list[dict[str, Any]]

    @property
    def cards(self) -> int:
        return sum(node["count"] * node["gpus"] for node in self.nodes)


@dataclass
class Answer:
    step_seconds: float | None  # None if no plan fits, or the keys are refused
    simulated: int
    seconds: float
    peak_bytes: int


def make_job(billions: int, length: int, batch: int, lora: bool = False) -> dict[str, Any]:
    width, hidden, layers, heads, kv_heads, tied = MODELS[billions]
    config = {"model_type": "llama", "vocab_size": 128256, "hidden_size": width, "intermediate_size": hidden}
    config |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config |= {"max_position_embeddings": 131072, "tie_word_embeddings": tied}
    model = {"config": config} | ({"lora": {"rank": 16}} if lora else {})
    return {"model": model, "data": {"sequence_length": length}, "train": {"global_batch": batch}}


def make_nodes(count: int, gpus: int, card: str, host_gib: int, gbits: int, **more: Any) -> dict[str, Any]:
    sizes = {"host_memory": f"{host_gib}GiB", "network": f"{gbits}Gbit/s"}
    return {"count": count, "gpus": gpus, "gpu": card} | sizes | more


def seeded_case(seed: int) -> Case:
    """One to three kinds of node with at most 64 cards, and one of the largest models that they hold."""
    draw = random.Random(seed)
    nodes: list[dict[str, Any]] = []
    gib = cards = 0
    for _ in range(draw.choice([1, 1, 2, 2, 3])):
        is_server = draw.random() < 0.6
        card = draw.choice(list(SERVER_CARDS if is_server else DESK_CARDS))
        gpus = draw.choice([4, 8, 8] if is_server else [1, 2, 4])
        count = min(draw.choice([1, 1, 2, 4]), (64 - cards) // gpus)
        host = gpus * draw.choice([64, 128] if is_server else [32, 64])
        gbits = draw.choice([100, 400, 1600] if is_server else [10, 25, 100])
        if count > 0:
            nodes.append(make_nodes(count, gpus, card, host, gbits, **draw.choice([{}, {"nvme": NVME}])))
        cards += count * gpus
        gib += count * gpus * (SERVER_CARDS | DESK_CARDS)[card]
    lora = draw.random() < 0.25
    billions = draw.choice([size for size in MODELS if size * (2 if lora else 8) <= gib and size < 405][-2:])
    length, batch = draw.choice([2048, 4096, 8192]), cards * draw.choice([2, 4, 8, 16])
    name = f"seed {seed}: {billions}B{' LoRA' * lora}, {batch} x {length} tokens"
    return Case(name, make_job(billions, length, batch, lora), nodes)


def plan(strata: Path, case: Case, keys: Sequence[str] = ()) -> Answer:
    with tempfile.TemporaryDirectory() as folder:
        job, cluster = Path(folder, "job.yaml"), Path(folder, "cluster.yaml")
        job.write_text(json.dumps(case.job))
        cluster.write_text(json.dumps({"nodes": case.nodes}))
        start = time.monotonic()
        words = [str(strata), "plan", str(job), *keys, "--cluster", str(cluster), "--json"]
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 2):
        sys.exit(f"{case.name} {' '.join(keys)}: strata plan failed")
    found: Any = json.loads(output) if output else {"plans": [{"step_seconds": None}], "simulated": 0}
    seconds = time.monotonic() - start
    return Answer(found["plans"][0]["step_seconds"], found["simulated"], seconds, usage.ru_maxrss << 10)


def describe_cards(case: Case) -> str:
    return " + ".join(f"{node['count'] * node['gpus']} {node['gpu']}" for node in case.nodes)


def check_cost(strata: Path, seeds: range) -> bool:
    h100 = [make_nodes(count, 8, "H100-80GB", 2048, 3200) for count in (2, 64, 512)]
    mixed = [h100[0], make_nodes(4, 8, "A100-80GB", 1024, 800), make_nodes(2, 8, "L40S", 512, 200)]
    small = [make_nodes(1, 1, card, 128, 10, nvme=NVME) for card in ("RTX-4090", "RTX-3090", "L4")]
    halls = [make_nodes(128, 8, card, 1024, 1600) for card in list(SERVER_CARDS)[:4]]
    cases = [
        Case("8B LoRA, 32 x 32768 tokens", make_job(8, 32768, 32, lora=True), small[:1]),
        Case("70B, 2048 x 4096 tokens", make_job(70, 4096, 2048), small),
        Case("8B, 512 x 8192 tokens", make_job(8, 8192, 512), mixed),
        Case("70B, 2048 x 4096 tokens", make_job(70, 4096, 2048), mixed),
        Case("405B, 2048 x 8192 tokens", make_job(405, 8192, 2048), [h100[1]]),
        Case("405B, 2048 x 8192 tokens", make_job(405, 8192, 2048), [h100[2]]),
        Case("70B, 4096 x 8192 tokens", make_job(70, 8192, 4096), halls),
    ]
    print("| Job | Cards | Seconds to plan | MiB | Plans simulated | Best step |\n|---|---|--:|--:|--:|--:|")
    passed = True
    for case in cases + [seeded_case(seed) for seed in seeds]:
        found = plan(strata, case)
        passed &= found.peak_bytes < MOST_BYTES and found.seconds < (10 if case.cards <= 64 else 60)
        step = f"{found.step_seconds:.4g} s" if found.step_seconds else "none fits"
        cost = f"{found.seconds:.1f} | {found.peak_bytes >> 20} | {found.simulated}"
        print(f"| {case.name} | {describe_cards(case)} | {cost} | {step} |", flush=True)
    return passed


def check_keys(strata: Path, seeds: range) -> bool:
    keys = [f"{key}={value}" for key, values in KEYS.items() for value in values]
    print("| Job | Cards | Free search | Best fixed key | Its gain |\n|---|---|--:|---|--:|")
    worst = 0.0
    for case in map(seeded_case, seeds):
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            runs = [pool.submit(plan, strata, case, words) for words in [[], *([key] for key in keys)]]
        free, *fixed = (run.result().step_seconds or float("inf") for run in runs)
        seconds, key = min(zip(fixed, keys, strict=True))
        gain = 1 if free == seconds else free / seconds
        worst = max(worst, gain)
        print(
            f"| {case.name} | {describe_cards(case)} | {free:.4g} s | {key} | {gain - 1:+.1%} |", flush=True
        )
    print(f"\nThe largest gain is {worst - 1:.1%}.")
    return worst <= MOST_GAIN


def main() -> int:
    parts = {"cost": check_cost, "keys": check_keys}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 50), metavar=("FIRST", "END"))
    parser.add_argument("--strata", type=Path, default=ROOT / "build/release/bin/strata")
    options = parser.parse_args()
    return 0 if parts[options.part](options.strata, range(*options.seeds)) else 1


if __name__ == "__main__":
    sys.exit(main())
