"""Writes auto_tokenizer_cases.json: what `AutoTokenizer` 5 makes of files beside a tiny tokenizer."""

import json
import shutil
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

HERE = Path(__file__).parent
TEXT = "The <new> river<old> <pad>a</s>The  <img> <unk>é <tool> <|endoftext|> a\u20d7"
TEMPLATE = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}"
CONFIG, MAP, MODEL = "tokenizer_config.json", "special_tokens_map.json", "config.json"


def listed(*tokens):
    return {str(index): {"normalized": False, **token} for index, token in tokens}


def plain(**keys):
    return {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", **keys}


def llama(**keys):
    return {CONFIG: {"tokenizer_class": "LlamaTokenizer", **keys}, MODEL: {"model_type": "llama"}}


NEW, OLD = {"content": "<new>", "special": True}, {"content": "<old>", "rstrip": True}
CASES = {
    "only the decoder lists them, in another order and with a gap": (
        "qwen2",
        {CONFIG: plain(added_tokens_decoder=listed((1000, NEW), (409, OLD)))},
    ),
    "the decoder changes an option": (
        "qwen2",
        {CONFIG: plain(added_tokens_decoder=listed((401, {"content": "<tool>", "lstrip": True})))},
    ),
    "only added_tokens.json lists them": (
        "qwen2",
        {CONFIG: plain(), "added_tokens.json": {"<new>": 410, "<old>": 409}},
    ),
    "the decoder overrules added_tokens.json": (
        "qwen2",
        {CONFIG: plain(added_tokens_decoder={}), "added_tokens.json": {"<new>": 409}},
    ),
    "named": ("qwen2", {CONFIG: plain(pad_token="<pad>", additional_special_tokens=["<new>"])}),
    "named by the model": ("qwen2", {CONFIG: plain(extra_special_tokens={"image_token": "<img>"})}),
    "saved by version 5": (
        "qwen2",
        {CONFIG: plain(tokenizer_class="TokenizersBackend", extra_special_tokens=["<new>"])},
    ),
    "the map overrules an old config": (
        "llama3",
        {CONFIG: plain(bos_token="<s>"), MAP: {"bos_token": "</s>", "eos_token": "<s>", "pad_token": OLD}},
    ),
    "a new config overrules the map": (
        "llama3",
        {CONFIG: plain(added_tokens_decoder={}), MAP: {"bos_token": "<s>", "eos_token": "<s>"}},
    ),
    "GPT-2's defaults": (
        "gpt2",
        {MODEL: {"model_type": "gpt2"}, "added_tokens.json": {"<|endoftext|>": 409}},
    ),
    "GPT-2's prefix": (
        "gpt2",
        {
            CONFIG: plain(
                tokenizer_class="GPT2Tokenizer", add_prefix_space=True, bos_token=None, unk_token=None
            )
        },
    ),
    "not legacy": ("llama2", llama(legacy=False)),
    "no prefix": ("llama2", llama(add_prefix_space=False)),
    "legacy with a prefix": ("mistral", llama(legacy=True, add_prefix_space=True)),
    "a mistral model": (
        "llama2",
        {
            **llama(legacy=False, eos_token="</s>", bos_token="<s>", unk_token="<unk>"),
            MODEL: {"model_type": "mistral"},
        },
    ),
    "add_bos_token": ("mistral", llama(legacy=False, add_bos_token=False)),
    **{
        f"the class of {kind} is passed over": (
            "llama2",
            {**llama(legacy=False, eos_token="</s>"), MODEL: {"model_type": kind}},
        )
        for kind in ("granite", "ministral3", "mistral3", "olmo2", "olmo3", "phi3")
        + ("glm4_moe", "glm4_moe_lite", "mixtral")
    },
    **{
        f"{kind} with Qwen2's pattern, as a {name}": (
            "qwen2",
            {
                CONFIG: plain(tokenizer_class=name, unk_token=None, pad_token=None),
                MODEL: {"model_type": kind},
            },
        )
        for kind, name in [
            ("qwen3_5", "Qwen2Tokenizer"),
            ("qwen3_5_text", "Qwen2Tokenizer"),
            ("qwen3_5_text", "Qwen3_5Tokenizer"),
            ("qwen3_5_moe", "Qwen2Tokenizer"),
            ("qwen3_5_moe_text", "Qwen2Tokenizer"),
            ("qwen2_moe", "PreTrainedTokenizerFast"),
        ]
    },
    "qwen3_5 with an auto_map": (
        "qwen2",
        {CONFIG: plain(auto_map={"AutoTokenizer": [None, "a.B"]}), MODEL: {"model_type": "qwen3_5"}},
    ),
    **{
        f"the defaults of {kind}": (
            "gemma",
            {"added_tokens.json": {"<pad>": 500, "<eos>": 501, "<bos>": 502}, MODEL: {"model_type": kind}},
        )
        for kind in ("gemma2", "gemma3", "gemma3_text")
    },
    **{
        f"the defaults of {kind}": (
            "qwen2",
            {"added_tokens.json": {"<|endoftext|>": 409}, MODEL: {"model_type": kind}},
        )
        for kind in ("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text")
    },
    "the defaults of olmoe": (
        "gpt2",
        {"added_tokens.json": {"<|endoftext|>": 409, "<|padding|>": 410}, MODEL: {"model_type": "olmoe"}},
    ),
    **{
        f"{kind} with Llama's class around bytes": (
            "deepseek_v3",
            {**llama(legacy=True, add_bos_token=True, eos_token="</s>"), MODEL: {"model_type": kind}},
        )
        for kind in ("deepseek_v3", "gpt_oss", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next")
    },
    "deepseek_v3 with Llama's own tokenizer": (
        "llama2",
        {**llama(legacy=False), MODEL: {"model_type": "deepseek_v3"}},
    ),
}


def write_folder(folder, family, files):
    shutil.copy(HERE / "tokenizers" / f"{family}.json", folder / "tokenizer.json")
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents), encoding="utf-8")


def main():
    lines = []
    for name, (family, files) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_folder(Path(folder), family, files)
            tokenizer = AutoTokenizer.from_pretrained(folder)
        rendered = tokenizer.apply_chat_template([{"role": "user"}], chat_template=TEMPLATE, tokenize=False)
        case = {"name": name, "family": family, "files": files, "ids": tokenizer(TEXT)["input_ids"]}
        lines.append(json.dumps({**case, "end": tokenizer.eos_token_id, "rendered": rendered}))
    start = f'"text": {json.dumps(TEXT)}, "template": {json.dumps(TEMPLATE)}'
    cases = ",\n".join(lines)
    (HERE / "auto_tokenizer_cases.json").write_text(
        f'{{{start}, "cases": [\n{cases}\n]}}\n', encoding="utf-8"
    )


if __name__ == "__main__":
    main()
