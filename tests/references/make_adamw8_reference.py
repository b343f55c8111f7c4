"""Remakes adamw8.json: the sixth step of bitsandbytes' AdamW8bit on the CPU, with its inputs and results.

The last of the four blocks has gradients of very different sizes. bitsandbytes' CPU encoder goes through a
coarse table, so `nearest` has the codes that its portable encoder, which searches the map, gives for the same
moments.
"""

import json
from pathlib import Path
from typing import Any

import bitsandbytes
import torch

SETTINGS: dict[str, Any] = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
COUNT, BLOCK, STEP = 1024, 256, 6


def floats(values: torch.Tensor) -> list[float]:
    return [float(str(value)) for value in values.detach().numpy()]  # the fewest digits that fp32 needs


def contents(weights: torch.Tensor, state: dict[str, Any]) -> dict[str, Any]:
    moments = {
        name: {"codes": state[f"state{n}"].tolist(), "scales": floats(state[f"absmax{n}"])}
        for n, name in ((1, "m"), (2, "v"))
    }
    return {"weights": floats(weights), **moments}


def nearest_codes(values: torch.Tensor, levels: torch.Tensor) -> list[int]:
    operator = torch.ops.bitsandbytes.quantize_blockwise.default
    codes, _ = operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, values, levels, BLOCK)
    return list(codes.tolist())


def main() -> None:
    torch.manual_seed(0)
    sizes = torch.cat(
        [torch.full((BLOCK,), size) for size in (1.0, 1e-3, 1e-7)] + [torch.logspace(0, -7, BLOCK)]
    )
    weights = torch.nn.Parameter(torch.randn(COUNT))
    optimizer = bitsandbytes.optim.AdamW8bit([weights], min_8bit_size=COUNT, **SETTINGS)
    for _ in range(STEP - 1):
        weights.grad = torch.randn(COUNT) * sizes
        optimizer.step()
    state = optimizer.state[weights]
    state["state2"][-64:] = 0  # which its encoder for CPUs never gives
    state["state1"][-64:] = 127
    before = contents(weights, state)
    m, v = (
        state[f"qmap{n}"][state[f"state{n}"].long()] * state[f"absmax{n}"].repeat_interleave(BLOCK)
        for n in (1, 2)
    )
    weights.grad = gradient = torch.randn(COUNT) * sizes
    optimizer.step()

    beta1, beta2 = SETTINGS["betas"]
    after = contents(weights, state)
    after["m"]["nearest"] = nearest_codes(beta1 * m + (1 - beta1) * gradient, state["qmap1"])
    after["v"]["nearest"] = nearest_codes(beta2 * v + (1 - beta2) * gradient**2, state["qmap2"])
    record = {
        "bitsandbytes": bitsandbytes.__version__,
        "settings": {**SETTINGS, "step": STEP},
        "levels": {"m": floats(state["qmap1"]), "v": floats(state["qmap2"])},
        "gradient": floats(gradient),
        "before": before,
        "after": after,
    }
    Path(__file__).with_name("adamw8.json").write_text(json.dumps(record, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
