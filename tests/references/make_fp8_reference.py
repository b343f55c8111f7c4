"""Remakes fp8_linear.safetensors: one linear layer's three products under torchao's emulation of FP8.

The recipe is `tensorwise`, with scales rounded down to a power of two. The operands x, weight and dy are
exact in bf16, and the results y, dx and dweight are left in fp32.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear

TOKENS, INPUTS, OUTPUTS = 27, 32, 48


def draw(rows, columns, size, binades):
    """Rows of such different sizes that the scale decides which are subnormal in FP8, or vanish."""
    sizes = size * torch.exp2(-torch.linspace(0, binades, rows))
    return (torch.randn(rows, columns) * sizes[:, None]).bfloat16().float()


def main():
    torch.manual_seed(0)
    x = draw(TOKENS, INPUTS, 3, 18).requires_grad_()
    dy = draw(TOKENS, OUTPUTS, 1e-4, 32).flip(0)
    plain = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    plain.weight.data = draw(OUTPUTS, INPUTS, 0.05, 18)
    layer = Float8Linear.from_float(plain, Float8LinearConfig(emulate=True, round_scales_to_power_of_2=True))
    y = layer(x)
    y.backward(dy)
    tensors = {"x": x, "weight": layer.weight, "dy": dy, "y": y, "dx": x.grad, "dweight": layer.weight.grad}
    save_file(
        {name: tensor.detach().contiguous() for name, tensor in tensors.items()},
        Path(__file__).parent / "fp8_linear.safetensors",
    )


if __name__ == "__main__":
    main()
