"""Remakes this folder: a `mistral` inside the `mistral3` wrapper, trained as make_references.py trains.

model/          as `save_pretrained` writes it in bf16, with the processor's files
final/          the text model after ten steps
expected.json   loss, grad_norm and lr of each step
lora/           the same for an adapter of the text model, as in make_tuning_references.py
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

FOLDER = Path(__file__).parent
sys.path.insert(0, str(FOLDER.parent))

import make_references as base  # noqa: E402
import make_tuning_references as tuning  # noqa: E402

SIZES = {"intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}
TEXT = {"vocab_size": 67, "hidden_size": 16, "num_hidden_layers": 2, "num_key_value_heads": 1}
CONFIG = {
    "model_type": "mistral3",
    "image_token_index": 10,
    "text_config": {**SIZES, **TEXT, "rope_theta": 100.0, "sliding_window": None, "eos_token_id": 2},
    "vision_config": {**SIZES, "hidden_size": 16, "num_hidden_layers": 1, "image_size": 8, "patch_size": 2},
}
LORA = {
    "r": 3,
    "lora_alpha": 12,
    "target_modules": r".*language_model.*\.(q_proj|1\.mlp\.up_proj)",
    "trainable_token_indices": {"embed_tokens": [12, 3, 4], "lm_head": [60, 12]},
}


def save_initial_model() -> None:
    torch.manual_seed(0)
    config = base.make_config(CONFIG | {"tie_word_embeddings": False})
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.dim() == 1), std=0.3)
    model.to(torch.bfloat16).save_pretrained(FOLDER / "model")
    # It leaves to `transformers` the text model's type, and that the head is not tied.
    base.write_json(FOLDER / "model/config.json", CONFIG)
    base.write_json(
        FOLDER / "model/preprocessor_config.json",
        {"image_processor_type": "PixtralImageProcessor", "patch_size": 2},
    )
    base.write_json(FOLDER / "model/processor_config.json", {"processor_class": "PixtralProcessor"})
    base.write_json(FOLDER / "model/chat_template.json", {"chat_template": "{{ messages[0].content }}"})


def load() -> Any:
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        FOLDER / "model", dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    assert model.lm_head.weight is not model.get_input_embeddings().weight
    model.config.tie_word_embeddings = False  # as it was loaded; PEFT goes by this key
    return model


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    rows = [json.loads(line) for line in (base.FOLDER / "rows.jsonl").read_text().splitlines()]
    for name in ("model", "final", "lora"):
        shutil.rmtree(FOLDER / name, ignore_errors=True)
    save_initial_model()
    made_with = {"made_with": f"torch {torch.__version__}, transformers {transformers.__version__}"}

    model = load()
    base.write_json(FOLDER / "expected.json", base.train(model, rows) | made_with)
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        saved = load_file(Path(scratch) / "model.safetensors")
        base.save_weights(FOLDER / "final", {n: w for n, w in saved.items() if "language_model" in n})

    history = tuning.train_lora(FOLDER / "lora", load(), LORA, rows)
    base.write_json(FOLDER / "lora/expected.json", history | made_with)


if __name__ == "__main__":
    main()
