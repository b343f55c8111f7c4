"""Remakes quantized/ and its cases in tuning/, or only those of the folders named as arguments.

CASE/model/         a quantized folder. `transformers` saves those of bitsandbytes, but for the experts that
                    only its version 4 quantized. It encodes MXFP4 and FP8 only on a GPU, so those folders are
                    written here, in the published layouts
CASE/expected.json  digests: XXH3-128 of each tensor in fp32, as bitsandbytes or `transformers` decodes it,
                    under the name and in the layout that a folder of floats has
quantizer.json      every 23rd weight of a matrix which bitsandbytes has quantized and decoded
"""

import functools
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import make_references as base
import peft
import torch
import transformers
import xxhash
from cases import Case
from experts import as_stored
from make_tuning_references import save_adapter
from safetensors.torch import load_file
from transformers.integrations import finegrained_fp8, mxfp4

Weights = dict[str, torch.Tensor]
FOLDER = base.FOLDER / "quantized"
NF4_STATE = ".quant_state.bitsandbytes__nf4"
VERSIONS = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, peft, bnb))


def resized(name: str, spread: float = 0.2, **keys: Any) -> Case:
    return replace(base.CASES[name], config=base.CASES[name].config | keys, spread=spread, shards=1)


def floats_of(case: Case) -> Weights:
    weights = base.random_weights(case.config, 0, case.spread)
    stored: Weights = as_stored({name: each.bfloat16() for name, each in weights.items()}, case)
    return stored


def save(folder: Path, weights: Weights, config: dict[str, Any], shards: int = 1) -> None:
    base.save_weights(folder, weights, shards)
    base.write_json(folder / "config.json", config)


def digest(tensor: torch.Tensor) -> str:
    return str(xxhash.xxh3_128_hexdigest(tensor.detach().float().contiguous().numpy().tobytes()))


def decode_nf4(stored: Weights) -> Weights:
    decoded = {name: each for name, each in stored.items() if ".weight." not in name}
    for name in (name.removesuffix(NF4_STATE) for name in stored if name.endswith(NF4_STATE)):
        parts = {key: each for key, each in stored.items() if key.startswith(f"{name}.")}
        state = bnb.functional.QuantState.from_dict(parts, torch.device("cpu"))
        matrix = bnb.functional.dequantize_4bit(stored[name], state)
        decoded[name] = matrix.T if name.startswith("transformer.h.") else matrix
    return decoded


def save_with_bitsandbytes(folder: Path, source: Path, dtype: torch.dtype, **keys: Any) -> Weights:
    config = json.loads((source / "config.json").read_text())
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, **keys
    )
    is_wrapped = "text_config" in config
    model_class = getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_wrapped else 'CausalLM'}")
    model_class.from_pretrained(source, dtype=dtype, quantization_config=quantization).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    return decode_nf4(load_file(folder / "model.safetensors"))


def save_case_with_bitsandbytes(folder: Path, case: Case, dtype: torch.dtype, **keys: Any) -> Weights:
    with tempfile.TemporaryDirectory() as temporary:
        save(Path(temporary) / "floats", floats_of(case), case.config)
        return save_with_bitsandbytes(folder, Path(temporary) / "floats", dtype, **keys)


def nf4_llama(folder: Path) -> Weights:
    """Blocks straddle rows, and the MLP's matrices have two nested scales. Its state says fp32, as only then
    do bitsandbytes' forward and backward passes in fp32 use the same weights."""
    case = resized("llama3", 0.15, hidden_size=48, intermediate_size=360)
    return save_case_with_bitsandbytes(folder, case, torch.float32, bnb_4bit_use_double_quant=True)


def nf4_single_llama(folder: Path) -> Weights:
    """The head is quantized, some modules are not, and the codes pass for floats, as FSDP wants them."""
    skipped = ["model.layers.0.mlp", "1.self_attn.k_proj"]
    return save_case_with_bitsandbytes(
        folder,
        resized("llama2"),
        torch.bfloat16,
        llm_int8_skip_modules=skipped,
        bnb_4bit_quant_storage=torch.bfloat16,
    )


def nf4_single_gpt2(folder: Path) -> Weights:
    """Rows start in the middle of a byte."""
    return save_case_with_bitsandbytes(folder, resized("gpt2", n_embd=18, n_inner=37), torch.float16)


def nf4_single_wrapped(folder: Path) -> Weights:
    """The vision tower is quantized too."""
    skipped = ["lm_head", r"model\.language_model\.layers\.\d*0\.(mlp|self_attn\.o_proj)"]
    source = base.FOLDER / "wrapped" / "model"
    decoded = save_with_bitsandbytes(folder, source, torch.bfloat16, llm_int8_skip_modules=skipped)
    # `transformers` saves every mistral3 as tied, also with a head of its own.
    config = json.loads((folder / "config.json").read_text())
    base.write_json(folder / "config.json", config | {"tie_word_embeddings": False})
    return decoded


def nf4_qwen3_moe(folder: Path) -> Weights:
    """As version 4 saved it, to which each expert's matrices and the router were linear modules."""
    case = resized("qwen3_moe", num_experts=4)
    stored = floats_of(case)
    for name in [name for name, each in stored.items() if each.dim() == 2 and ".layers." in name]:
        stored[name], state = bnb.functional.quantize_4bit(
            stored[name], blocksize=64, compress_statistics=True, quant_type="nf4"
        )
        stored |= {f"{name}.{key}": each.clone() for key, each in state.as_dict(packed=True).items()}
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    keys = {"quantization_config": quantization.to_dict(), "transformers_version": "4.57.1"}
    save(folder, stored, case.config | keys)
    return decode_nf4(stored)


def load_dequantized(folder: Path, quantization: Any) -> Weights:
    config = json.loads((folder / "config.json").read_text())
    model, report = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder, dtype=torch.float32, quantization_config=quantization, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return dict(model.state_dict())


def mxfp4_gpt_oss(folder: Path) -> Weights:
    case = resized("gpt_oss", 0.15, hidden_size=32, intermediate_size=64, num_local_experts=4)
    stored = floats_of(case)
    for name in [name for name in stored if name.endswith("_proj")]:
        blocks = stored.pop(name).float().mT.unflatten(-1, (-1, 32))
        exponents = blocks.abs().amax(-1).log2().floor() - 2
        distances = (blocks / exponents.exp2()[..., None])[..., None] - torch.tensor(mxfp4.FP4_VALUES)
        codes = distances.abs().argmin(-1).byte()
        stored[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()
        stored[f"{name}_scales"] = (exponents + 127).byte().contiguous()
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    quantization = {"modules_to_not_convert": skipped, "quant_method": "mxfp4"}
    save(folder, stored, case.config | {"quantization_config": quantization})
    return load_dequantized(folder, transformers.Mxfp4Config(dequantize=True))


def encode_fp8(stored: Weights, is_quantized: Callable[[str], bool], block: int, dtype: torch.dtype) -> None:
    for name in [name for name, each in stored.items() if each.dim() >= 2 and is_quantized(name)]:
        weight = stored[name].float()
        largest = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
        scales = largest / 448
        if dtype == torch.float8_e8m0fnu:  # spread out, or most blocks would have the same
            scales = (scales.log2().ceil() + torch.arange(scales.numel()).view(scales.shape) % 5).exp2()
        scales = scales.to(dtype)
        rows, columns = (torch.arange(size) // block for size in weight.shape[-2:])
        codes = weight / scales.float()[..., rows[:, None], columns]
        stored[name] = codes.clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales


def fp8_deepseek_v3(folder: Path) -> Weights:
    """Blocks at the edges are partial, and the layer for multi-token prediction is carried."""
    case = resized("deepseek_v3", 0.08, hidden_size=136, intermediate_size=132)
    stored = floats_of(case)
    for end in ("self_attn.o_proj.weight", "mlp.experts.0.up_proj.weight", "input_layernorm.weight"):
        stored[f"model.layers.2.{end}"] = -stored[f"model.layers.1.{end}"]
    encode_fp8(stored, lambda name: "_proj" in name, 128, torch.float32)
    quantization = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8"}
    quantization_keys = {"quantization_config": quantization | {"weight_block_size": [128, 128]}}
    save(folder, stored, case.config | quantization_keys, shards=3)
    # Loading with dequantize=True does not know partial blocks. This is what FP8Linear decodes with.
    for name in [name.removesuffix("_scale_inv") for name in stored if name.endswith("_scale_inv")]:
        scales = stored.pop(f"{name}_scale_inv")
        matrix = finegrained_fp8._dequantize_fp8_weight(stored[name], scales, [128, 128], torch.float32)
        stored[name] = matrix.bfloat16() if ".layers.2." in name else matrix
    return stored


def fp8_qwen3_moe(folder: Path) -> Weights:
    """The experts are fused, and a scale is a byte."""
    case = resized("qwen3_moe", num_hidden_layers=1, num_experts=3, moe_intermediate_size=256)
    stored = floats_of(replace(case, fused=True))
    encode_fp8(stored, lambda name: "_proj" in name and "v_proj" not in name, 128, torch.float8_e8m0fnu)
    skipped = ["lm_head", "model.layers.0.mlp.gate", "model.layers.0.self_attn.v_proj"]
    quantization = transformers.FineGrainedFP8Config(scale_fmt="ue8m0", modules_to_not_convert=skipped)
    save(folder, stored, case.config | {"quantization_config": quantization.to_dict()})
    decoded = load_dequantized(folder, transformers.FineGrainedFP8Config(dequantize=True))
    # Loading passes over the scales of fused experts, so its decoder is called for them here.
    for name in (name for name in stored if name.endswith("_proj")):
        decoder = finegrained_fp8.Fp8Dequantize(None)
        decoded[name] = decoder._dequantize_one(stored[name], stored[f"{name}_scale_inv"], torch.float32)
    return decoded


def fp8_ministral3(folder: Path) -> Weights:
    """Each matrix has one scale in bf16, though some are wider than a block, and one for its activations."""
    case = resized("ministral3", intermediate_size=140)
    stored = floats_of(case)
    encode_fp8(stored, lambda name: "_proj" in name, 1024, torch.bfloat16)
    for name in [name for name in stored if name.endswith("_scale_inv")]:
        stored[name] = stored[name].reshape(())
        stored[name.replace("weight_scale_inv", "activation_scale")] = torch.tensor(0.25).bfloat16()
    quantization = {"activation_scheme": "static", "quant_method": "fp8", "weight_block_size": None}
    save(folder, stored, case.config | {"quantization_config": quantization})
    return load_dequantized(folder, transformers.FineGrainedFP8Config(dequantize=True))


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["1.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"]
# The case whose recipe each follows, and its adapter's targets.
LORA: dict[str, tuple[str, dict[str, Any]]] = {
    "nf4_llama": ("llama3", {"target_modules": [*ATTENTION, "0.mlp.up_proj", "1.mlp.down_proj"]}),
    "mxfp4_gpt_oss": ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "fp8_deepseek_v3": (
        "deepseek_v3",
        {"target_modules": ["q_a_proj", "kv_b_proj", "o_proj"], "target_parameters": EXPERTS},
    ),
}


def train_lora(name: str, floats: Path, seed: int) -> dict[str, Any]:
    """NF4 is trained through bitsandbytes' layers. PEFT would quantize what it merges into those again, so
    merged/ comes from the decoded model."""
    source, keys = LORA[name]
    folder, case = base.FOLDER / "tuning" / f"lora_{name}", base.CASES[source]
    shutil.rmtree(folder, ignore_errors=True)
    model = base.load(FOLDER / name / "model" if name.startswith("nf4") else floats)
    assert any(isinstance(each, bnb.nn.Linear4bit) for each in model.modules()) == name.startswith("nf4")
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, **keys))
    for tensor, parameter in model.named_parameters():
        if "lora_B" in tensor:
            torch.nn.init.normal_(parameter, std=0.4)
    save_adapter(model, folder / "adapter")
    history = base.train(model, base.make_rows(), must_clip=False, router_loss=case.train.get("router_loss"))
    save_adapter(model, folder / "final")
    adapted = {f"{each}.weight" for each in model.targeted_module_names} | {*model.targeted_parameter_names}
    merged = peft.PeftModel.from_pretrained(base.load(floats), folder / "final").merge_and_unload()
    changed = {tensor: merged.state_dict()[tensor].contiguous() for tensor in sorted(adapted)}
    base.save_weights(folder / "merged", as_stored(changed, case))
    expected: dict[str, Any] = {"model": f"quantized/{name}", **history, "made_with": VERSIONS}
    base.write_json(folder / "expected.json", expected)
    return expected


def write_quantizer_reference() -> None:
    index = torch.arange(70 * 320).view(70, 320)
    weights = ((index * 40503 % 4096) / 4096 - 0.5) * (1 + index // 320 % 7)
    codes, state = bnb.functional.quantize_4bit(
        weights, blocksize=64, compress_statistics=True, quant_type="nf4"
    )
    decoded = bnb.functional.dequantize_4bit(codes, state)
    record = {"weights": decoded.flatten()[::23].tolist(), "made_with": VERSIONS}
    (FOLDER / "quantizer.json").write_text(json.dumps(record) + "\n")


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    write_quantizer_reference()
    nf4 = (nf4_llama, nf4_single_llama, nf4_single_gpt2, nf4_single_wrapped, nf4_qwen3_moe)
    for make in (*nf4, mxfp4_gpt_oss, fp8_deepseek_v3, fp8_qwen3_moe, fp8_ministral3):
        name, folder = make.__name__, FOLDER / make.__name__
        if sys.argv[1:] and name not in sys.argv:
            continue
        shutil.rmtree(folder, ignore_errors=True)
        decoded = make(folder / "model")
        keys = base.CASES[LORA[name][0]].train if name in LORA else {}
        digests = {tensor: digest(decoded[tensor]) for tensor in sorted(decoded)}
        expected = {"digests": digests, "made_with": VERSIONS} | ({"train": keys} if keys else {})
        base.write_json(folder / "expected.json", expected)
        print(name, len(digests))
        if name not in LORA:
            continue
        config = json.loads((folder / "model/config.json").read_text())
        del config["quantization_config"]
        own = {tensor: each.contiguous() for tensor, each in decoded.items() if ".layers.2." not in tensor}
        with tempfile.TemporaryDirectory() as temporary:
            save(Path(temporary) / "floats", own, config)
            train = functools.partial(train_lora, name, Path(temporary) / "floats")
            history = base.without_near_ties(train, 0)
        print(name, history["loss"][0], history["grad_norm"][0])


if __name__ == "__main__":
    main()
