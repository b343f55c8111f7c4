#!/usr/bin/env python3
"""Plans jobs with experts, and prints the table of docs/planner.md that sets them beside published rates.

Every rate of Strata's is simulated. Exits 1 if a job has no plan, or takes over a minute of CPU time to plan.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MOST_SECONDS = 60

# What differs from each family's defaults. DeepSeek-V2-Lite's sizes are given to V3's family.
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "DeepSeek-V3": {"model_type": "deepseek_v3"},
    "DeepSeek-V2-Lite": {"model_type": "deepseek_v3", "vocab_size": 102400, "num_hidden_layers": 27}
    | {"hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408, "q_lora_rank": None}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 1}
    | {
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
    },
}


@dataclass
class Case:
    model: str
    batch: int
    length: int
    cards: int
    published: str = ""
    lora: dict[str, Any] | None = None
    host_gib: int = 128  # beside one card

    def job(self) -> dict[str, Any]:
        model = {"config": MODELS[self.model]} | ({"lora": self.lora} if self.lora else {})
        return {
            "model": model,
            "data": {"sequence_length": self.length},
            "train": {"global_batch": self.batch},
        }

    def node(self) -> dict[str, Any]:
        if self.cards == 1:
            disk = {"read": "7GB/s", "write": "5GB/s"}
            return {"gpu": "RTX-4090", "host_memory": f"{self.host_gib}GiB", "nvme": disk}
        return {
            "count": self.cards // 8,
            "gpus": 8,
            "gpu": "H100",
            "host_memory": "2TiB",
            "network": "3200Gbit/s",
        }

    def describe(self) -> str:
        cards = f"1 RTX-4090, {self.host_gib:,} GiB" if self.cards == 1 else f"{self.cards:,} H100"
        return f"{self.model}{' LoRA' * bool(self.lora)}, {self.batch} x {self.length} | {cards}"


BESIDE_EXPERTS = {"rank": 8, "experts": False}
CASES = [
    Case("DeepSeek-V2-Lite", 16, 512, 1, "530, KTransformers", BESIDE_EXPERTS),
    Case("DeepSeek-V3", 16, 512, 1, "40 on several cards together, KTransformers", BESIDE_EXPERTS, 1536),
    Case("Qwen3-30B-A3B", 16, 4096, 1, lora={"rank": 16}),
    Case("Qwen3-30B-A3B", 64, 4096, 1),
    Case("Qwen3-30B-A3B", 512, 4096, 8, "12,040, NeMo AutoModel"),
    Case("gpt-oss-20b", 256, 4096, 8, "13,058, NeMo AutoModel"),
    Case("DeepSeek-V3", 512, 4096, 256, "1,002, NeMo AutoModel"),
    Case("DeepSeek-V3", 4096, 4096, 512),
    Case("DeepSeek-V3", 8192, 4096, 1024, "865, NeMo AutoModel"),
]


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def best_plan(strata: Path, case: Case) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        job, cluster = Path(folder, "job.yaml"), Path(folder, "cluster.yaml")
        job.write_text(json.dumps(case.job()))
        cluster.write_text(json.dumps({"nodes": [case.node()]}))
        words = [str(strata), "plan", str(job), "--cluster", str(cluster), "--json"]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{case.describe()}: {done.stderr}")
    return json.loads(done.stdout)["plans"][0]


def describe_plan(plan: Any) -> str:
    keys = plan["job"]["parallel"]
    stages = len(keys["stages"]) if "stages" in keys else keys["pipeline"]
    parts = [f"{name} {keys[name]}" for name in ("expert", "tensor") if keys.get(name, 1) > 1]
    parts += [f"pipeline {stages}"] * (stages > 1 and keys["schedule"] != "round-robin")
    parts += [f"ZeRO-{keys['zero']}"] * (keys["zero"] > 0)
    return ", ".join([*parts, keys["schedule"], f"micro-batch {plan['job']['train']['micro_batch']}"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strata", type=Path, default=ROOT / "build/release/bin/strata")
    strata = parser.parse_args().strata
    print("| Job, sequences x tokens | Cards | Plan | Simulated | Published | CPU seconds to plan |")
    print("|---|---|---|--:|---|--:|")
    passed = True
    for case in CASES:
        start = cpu_seconds()
        plan = best_plan(strata, case)
        seconds = cpu_seconds() - start
        passed &= seconds < MOST_SECONDS
        rate = plan["tokens_per_second"] / case.cards
        print(
            f"| {case.describe()} | {describe_plan(plan)} | {rate:,.0f} | {case.published} | {seconds:.0f} |",
            flush=True,
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
