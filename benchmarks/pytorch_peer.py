"""Times training steps of a `transformers` model in PyTorch, and prints them as one JSON line.

The model has random weights unless a folder is given, SDPA attention, no dropout and no key/value cache. A
step is forward and backward over each micro-batch, global clipping and fused AdamW: the same work as a step
of Strata.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a Hugging Face config.json, or a folder with weights")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], required=True, help="bf16 is autocast over fp32 weights"
    )
    parser.add_argument("--compile", action="store_true", help="use torch.compile on the model and its loss")
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    parser.add_argument("--micro-batch", type=int, default=4, help="sequences in a micro-batch")
    parser.add_argument("--accumulation", type=int, default=1, help="micro-batches in a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, help="default: PyTorch's choice")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train PEFT's adapters on all linear layers")
    parser.add_argument("--nf4", action="store_true", help="with --lora: over bitsandbytes' 4-bit weights")
    return parser.parse_args()


def build_model(source: Path, device: str) -> Any:
    keys = json.loads((source / "config.json" if source.is_dir() else source).read_text())
    keys.update({key: 0.0 for key in keys if key.endswith(("pdrop", "dropout"))}, use_cache=False)
    if keys["model_type"] == "gpt2":
        keys.update(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    config = transformers.AutoConfig.for_model(**keys)
    # Under torch.compile, "sdpa" gets an explicit mask, which rules out the fast causal kernels. Under a name
    # of its own it gets none, and is simply causal: right for whole sequences without a sliding window.
    transformers.AttentionInterface.register("causal", transformers.AttentionInterface()["sdpa"])
    settings = {"config": config, "attn_implementation": "causal", "dtype": torch.float32}
    kind = transformers.AutoModelForCausalLM
    with torch.device(device):
        model = kind.from_pretrained(source, **settings) if source.is_dir() else kind.from_config(**settings)
    model.loss_type = (
        "ForCausalLM"  # GPT-2 has none, and the warning about that would split the compiled graph
    )
    return model.train()


class InBf16(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(torch.bfloat16)


def autocast_experts(model: torch.nn.Module) -> None:
    """Autocast does not reach grouped_mm, which would multiply fp32 weights in fp32.

    The casts pay only when they are compiled."""
    for module in [module for name, module in model.named_modules() if name.endswith(".experts")]:
        for name in ("gate_up_proj", "down_proj"):
            torch.nn.utils.parametrize.register_parametrization(module, name, InBf16(), unsafe=True)


def in_nf4(model: Any, dtype: torch.dtype) -> Any:
    """`transformers` quantizes only what it loads."""
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    with tempfile.TemporaryDirectory() as folder:
        model.to(dtype).save_pretrained(folder)
        loaded = type(model).from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="causal",
            quantization_config=quantization,
            device_map=model.device,
        )
    loaded.loss_type = model.loss_type
    return loaded.train()


def add_adapters(model: Any, rank: int, precision: str) -> Any:
    """As in Strata, frozen weights have the working precision, and the adapters are fp32."""
    import peft

    if precision == "bf16" and model.dtype != torch.bfloat16:
        model = model.to(torch.bfloat16)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    model = peft.get_peft_model(model, config)
    for module in model.modules():  # autocast would only undo PEFT's cast of each input to fp32
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
    return model


def parameter_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]


def build_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameter_groups(model), lr=3e-4, betas=(0.9, 0.95), eps=1e-8, fused=True)


def main() -> None:
    options = parse_arguments()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    if options.threads:
        torch.set_num_threads(options.threads)
    model = build_model(options.config, options.device)
    if options.precision == "bf16" and options.compile and not options.lora:
        autocast_experts(model)
    if options.nf4:
        model = in_nf4(model, torch.bfloat16 if options.precision == "bf16" else torch.float32)
    if options.lora:
        model = add_adapters(model, options.lora, options.precision)
    optimizer = build_optimizer(model)

    # Returning the loss alone lets the compiler drop the logits as early as it can.
    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(options.device, torch.bfloat16, enabled=options.precision == "bf16"):
            loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
        return loss

    forward: Callable[[torch.Tensor], torch.Tensor] = torch.compile(loss_of) if options.compile else loss_of
    shape = (options.accumulation, options.micro_batch, options.length)
    seconds, losses, began = [], [], time.time()
    for _ in range(options.steps):
        batch = torch.randint(model.config.vocab_size, shape, device=options.device)
        start = time.perf_counter()
        total = torch.zeros((), device=options.device)
        for tokens in batch:
            loss = forward(tokens.clone()) / options.accumulation
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())  # waits for the device
        seconds.append(time.perf_counter() - start)

    result = {
        "step_seconds": seconds,
        "loss": losses,
        "first_step_began": began,
        "tokens_per_step": options.accumulation * options.micro_batch * options.length,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    if options.device == "cuda":
        result["peak_device_bytes"] = torch.cuda.max_memory_reserved()
    print(json.dumps(result))


if __name__ == "__main__":
    main()
