#!/usr/bin/env python3
"""Plans configs/qlora-*.yaml for one RTX 4090, and prints the table of docs/quantization.md.

Every rate is simulated. Nothing is downloaded: the models' shapes are written here.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from planner_experts import MODELS, ROOT

GIB = 2**30
DISK = {"read": "7GB/s", "write": "5GB/s"}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def shape(model_type: str, *sizes: int, **keys: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(SIZES, sizes, strict=True)), **keys}


# Each recipe's config.json, and the GiB of host memory to plan it for.
RECIPES: dict[str, tuple[dict[str, Any], list[int]]] = {
    "8b": (shape("qwen3", 4096, 12288, 36, 32, 8, vocab_size=151936), [16]),
    "70b": (shape("llama", 8192, 28672, 80, 64, 8, vocab_size=128256), [16, 64]),
    "gpt-oss-20b": (MODELS["gpt-oss-20b"] | {"quantization_config": {"quant_method": "mxfp4"}}, [16]),
    "30b-a3b": (MODELS["Qwen3-30B-A3B"], [16]),
    "235b-a22b": (
        shape("qwen3_moe", 4096, 12288, 94, 64, 4, head_dim=128, moe_intermediate_size=1536),
        [32, 192],
    ),
}


def best_plan(strata: Path, job: Path, config: dict[str, Any], host_gib: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        cluster = Path(folder, "cluster.yaml")
        node = {"gpu": "RTX-4090", "host_memory": f"{host_gib}GiB", "nvme": DISK}
        cluster.write_text(json.dumps({"nodes": [node]}))
        Path(folder, "config.json").write_text(json.dumps(config))
        words = [str(strata), "plan", str(job), f"model.from={folder}", f"--cluster={cluster}", "--json"]
        return json.loads(subprocess.check_output(words))["plans"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strata", type=Path, default=ROOT / "build/release/bin/strata")
    strata = parser.parse_args().strata
    print("| Recipe | The host has, GiB | Card, GiB | Host, GiB | Disk, GiB | Simulated tokens/s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (config, hosts) in RECIPES.items():
        job = ROOT / f"configs/qlora-{name}.yaml"
        for host_gib in hosts:
            plan = best_plan(strata, job, config, host_gib)
            used = (plan["ranks"][0]["device_bytes"], plan["ranks"][0]["host_bytes"], plan["disk_bytes"])
            sizes = " | ".join(f"{each / GIB:.1f}" for each in used)
            link = f"[{job.name}](../configs/{job.name})"
            print(f"| {link} | {host_gib} | {sizes} | {plan['tokens_per_second']:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
