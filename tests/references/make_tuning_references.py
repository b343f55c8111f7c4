"""Remakes tuning/, or only the cases named as arguments, with PEFT, `transformers` and `torch.optim.AdamW`,
from the models of make_references.py.

CASE/expected.json  the model, the patterns it freezes, further keys, and loss, grad_norm and lr of each step
CASE/adapter/       for LoRA: the adapter to start from, as PEFT saves it
CASE/final/         the trained tensors after ten steps; for LoRA, as PEFT saves them
CASE/merged/        for LoRA: the adapted matrices and tables after PEFT's merge
"""

import fnmatch
import functools
import shutil
import sys
from pathlib import Path
from typing import Any

import make_references as base
import peft
import torch
import transformers
from experts import as_stored

LORA: dict[str, tuple[str, dict[str, Any]]] = {
    "lora_gpt2": ("gpt2", {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "fan_in_fan_out": True}),
    "lora_llama3": ("llama3", {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}),
    "lora_qwen3": (
        "qwen3",
        {
            "r": 2,
            "lora_alpha": 3,
            "use_rslora": True,
            "target_modules": ["q_proj", "v_proj", "1.mlp.up_proj"],
        },
    ),
    "tokens_llama3": (
        "llama3",
        {"r": 2, "lora_alpha": 4, "target_modules": ["v_proj"], "trainable_token_indices": [42, 4, 5, 66, 0]},
    ),
    "tokens_llama2": (
        "llama2",
        {
            "r": 2,
            "lora_alpha": 4,
            "target_modules": ["v_proj"],
            "trainable_token_indices": {"embed_tokens": [12, 3, 4, 42], "lm_head": [60, 12, 61]},
        },
    ),
}
NEWER = "qwen3_5 gemma2 gemma3 gemma4 ministral3 phi3 lfm2 olmo2 olmo3 granite smollm3".split()
LORA |= {f"lora_{name}": (name, {"r": 2, "lora_alpha": 3, "target_modules": "all-linear"}) for name in NEWER}
# PEFT takes bare names of an MLP's modules for the experts' too, and then doubles gate_up_proj's rank.
LORA["lora_qwen3_moe"] = (
    "qwen3_moe",
    {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
)
BOTH = ["gate_up_proj", "down_proj"]
EXPERTS = dict.fromkeys("qwen2_moe qwen3_5_moe qwen3_next gpt_oss deepseek_v3 gemma4_moe".split(), BOTH)
EXPERTS |= {"glm4_moe": BOTH, "glm4_moe_lite": [], "mixtral": BOTH[:1], "olmoe": BOTH[1:]}
LORA |= {
    f"lora_{name}": (name, {"r": 2, "lora_alpha": 3, "target_parameters": [f"experts.{m}" for m in matrices]})
    for name, matrices in EXPERTS.items()
}
FROZEN = {
    "freeze_gpt2": ("gpt2", ["*.wte.weight", "*.ln_1.weight", "*.ln_2.bias", "*.c_fc.bias", "*.1.attn.*"]),
    "freeze_qwen2": ("qwen2", ["*.embed_tokens.*", "*.0.*", "*.k_proj.*", "*.q_proj.bias", "*.gate_proj.*"]),
}
# The first caps its logits, and the second scales them.
PENALISED = {
    "z_loss_gemma2": ("gemma2", {"z_loss": 0.05, "no_decay": ["*.embed_tokens.*", "*.q_proj.*"]}),
    "z_loss_granite": ("granite", {"z_loss": 0.05, "no_decay": ["*.k_proj.*", "*.1.mlp.*"]}),
}


def save_adapter(model: Any, folder: Path) -> None:
    model.peft_config["default"].base_model_name_or_path = None
    model.save_pretrained(folder)
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace(f"{Path(__file__).resolve().parents[2]}/", ""))
    (folder / "README.md").unlink()


def trained_rows(model: Any) -> list[str]:
    return [name for name, _ in model.named_parameters() if "trainable_tokens" in name]


def linear_layers(model: Any) -> list[str]:
    """Of the blocks, without routers."""
    names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    ends = {".".join(name.split(".")[-2:]) for name in names}
    return sorted(ends - {"lm_head", "mlp.shared_expert_gate", "router.proj"})


def train_lora(folder: Path, source: str, keys: dict[str, Any], rows: list[Any], seed: int) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)
    case, model = base.CASES[source], base.load(base.FOLDER / source / "model")
    keys = {"target_modules": linear_layers(model)} | keys
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **keys))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at zero, it would hide mistakes in the first step
            torch.nn.init.normal_(parameter, std=0.4)
        if "trainable_tokens" in name:  # they start as the base's rows, which would hide a mix-up with those
            torch.nn.init.normal_(parameter, std=0.4)
    save_adapter(model, folder / "adapter")
    history: dict[str, Any] = base.train(
        model, rows, must_clip=False, router_loss=case.train.get("router_loss")
    )
    save_adapter(model, folder / "final")
    adapted = {f"{name}.weight" for name in model.targeted_module_names}
    adapted |= {name.split(".", 2)[2].split(".token_adapter")[0] + ".weight" for name in trained_rows(model)}
    adapted |= set(model.targeted_parameter_names)
    merged = model.merge_and_unload().state_dict()
    changed = {name: merged[name].contiguous() for name in sorted(adapted)}
    base.save_weights(folder / "merged", as_stored(changed, case))
    return history


def train_frozen(
    folder: Path, model: Any, patterns: list[str], rows: list[Any], **keys: Any
) -> dict[str, Any]:
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
    history: dict[str, Any] = base.train(model, rows, **keys)
    trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    base.save_weights(folder / "final", trained)
    return history | {"freeze": patterns}


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    cases: dict[str, tuple[str, Any]] = {**LORA, **FROZEN, **PENALISED}
    for name, (source, details) in cases.items():
        if sys.argv[1:] and name not in sys.argv:
            continue
        folder = base.FOLDER / "tuning" / name
        shutil.rmtree(folder, ignore_errors=True)
        rows = base.make_rows(base.CASES[source].longest_row)
        if name in LORA:
            history = base.without_near_ties(functools.partial(train_lora, folder, source, details, rows), 0)
        elif name in PENALISED:
            history = train_frozen(folder, base.load(base.FOLDER / source / "model"), [], rows, **details)
            history["keys"] = {"train.z_loss": details["z_loss"], "optimizer.no_decay": details["no_decay"]}
        else:
            history = train_frozen(folder, base.load(base.FOLDER / source / "model"), details, rows)
        versions = (
            f"torch {torch.__version__}, transformers {transformers.__version__}, peft {peft.__version__}"
        )
        base.write_json(folder / "expected.json", {"model": source, **history, "made_with": versions})
        print(name, history["loss"][0], history["grad_norm"][0])


if __name__ == "__main__":
    main()
