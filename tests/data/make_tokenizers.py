#!/usr/bin/env python3
"""Writes tests/data/tokenizers: a tiny tokenizer in each family's style, and its ids from `tokenizers`."""

import json
import random
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

FOLDER = Path(__file__).parent / "tokenizers"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_V3_PATTERNS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
GPT_OSS_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CLITIC}|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

TEXTS = [
    "",
    " ",
    "hello world",
    " hello  world ",
    "The river runs under the hill, and the rain runs into the river.",
    "It's here; they'RE not. We'll see, I'M sure. 'tis 'ſ",
    "3333 12345678 3.14 x86 ٣٤٥ ½Ⅷ",
    "one\n\ntwo \n three\r\n\r\n\tfour    five   \n",
    "if (a[i] != b) {\n    return -1;\n}\n",
    "aaaaaaa AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA",
    " Việt Nam, Việt",
    "cafe\u0301 café A\u030a \u212b q\u0323\u0307 q\u0307\u0323 \u1112\u1161\u11ab \uac00\u11a7",
    "a\u0d3b\u0334 a\u1df9\u0301 \U00011935\U00011930",  # newer than the NFC of `tokenizers`
    "Река течёт под холмом. 川は丘の下を流れる。النهر नदी แม่น้ำ",
    "👩\u200d👩\u200d👧 🇳🇴 👍🏽!",
    "a\u00a0b\u2003 c\u3000\u3000d\u0085e\u2028f\x0b\x0c\x1c",
    "a \u180e\u180e b \u180ec",  # white space to PCRE2 only
    "a\U00031350b \ua7cbs 1\U00011f501 \U00010d40.",  # letters and digits of Unicode 15 and 16
    "\x00\x01\x04 zero\x7f\ufeff",
    "▁ ▁▁the▁river",
    "<0x41> <unk>",
    "<s>hello</s> <s> world</s></s>",
    "<tool><tool_call>the <tool_cal <tool_call",
    "the \t<left> river <right> \n the<both>  <both> hill",
    "riv river_ a riv. xriv riv1 ériv riv",
    "the cafe\u0301s and the cafés",
    "a\u306e a\u30fc a\u3105 \u30fb \u3002 \u20ac \u200b \u00a7 .the",  # in and beside DeepSeek's ranges
    "a \U0001fae8 \u2ffc \U00011b00 \u1b4e \U0001fae0 \U0003fff0",  # symbols of Unicode 15 and 16
]


def mixed_texts():
    """Pieces of the texts in chance order, which brings the rules against each other."""
    chance = random.Random(1)

    def piece():
        text = chance.choice(TEXTS)
        start = chance.randrange(len(text) + 1)
        return text[start : start + chance.randrange(1, 14)]

    return ["".join(piece() for _ in range(5)) for _ in range(20)]


def learn(tokenizer, size, alphabet=()):
    """The vocabulary and merges that the pipeline learns from the texts."""
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=list(alphabet), show_progress=False)
    tokenizer.train_from_iterator(TEXTS[2:10] * 3 + TEXTS[16:18] * 4, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(merge) for merge in model["merges"]]


def assemble(tokens, merges, normalizer, pre_tokenizer, start=False, normalized=False, **flags):
    vocabulary = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, **flags))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.add_special_tokens([AddedToken(text, normalized=normalized) for text in ("<s>", "</s>")])
    tokenizer.add_tokens(
        [
            AddedToken("<tool>", normalized=False),
            AddedToken("<tool_call>", normalized=False),
            AddedToken("<tool", normalized=False),
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
            AddedToken("riv", single_word=True, normalized=False),
            AddedToken("cafe\u0301s", normalized=True),
        ]
    )
    if start:
        special = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=special)
    return tokenizer


def byte_level(pre_tokenizer, normalizer=None, extra=(), missing="", **options):
    # It learns from unsplit text, and joins "a", "1" and space to the first byte of a long character. So a
    # wrong split gives wrong ids.
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = learn(learner, 380, pre.ByteLevel.alphabet())
    probes = [(left, right) for left in "a1Ġ" for right in "ÂÃáâãêð" if (left, right) not in merges]
    merges = probes + merges
    tokens = [token for token in tokens if token not in set(missing)] + [*map("".join, probes), *extra]
    tokenizer = assemble(tokens, merges, normalizer, pre_tokenizer, **options)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece(normalizer, pre_tokenizer, byte_fallback=True, fuse_unk=True, **options):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre.Metaspace()
    tokens, merges = learn(learner, 150)
    fallback = [f"<0x{byte:02X}>" for byte in range(256)] if byte_fallback else []
    return assemble(
        ["<unk>", "<s>", "</s>", *fallback, *tokens, "▁▁", "▁▁▁▁"],
        [*merges, ("▁", "▁"), ("▁▁", "▁▁")],
        normalizer,
        pre_tokenizer,
        unk_token="<unk>",
        byte_fallback=byte_fallback,
        fuse_unk=fuse_unk,
        **options,
    )


def then_bytes(*steps):
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def split_then_bytes(pattern):
    return then_bytes(pre.Split(Regex(pattern), "isolated"))


def gemma():
    """As Gemma 2's, it has no token <0x09>, and runs of line breaks among its added tokens."""
    split = pre.Split(" ", "merged_with_previous")
    tokenizer = sentence_piece(normalizers.Replace(" ", "▁"), split, start=True)
    tokenizer.add_tokens([AddedToken("\n" * count, normalized=False) for count in (1, 2)])
    return Tokenizer.from_str(tokenizer.to_str().replace("<0x09>", "<unused>"))


def families():
    plain = pre.ByteLevel(add_prefix_space=False)
    marks = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    yield "gpt2", byte_level(plain, normalized=True)
    yield "llama2", sentence_piece(marks, None, start=True, normalized=True)
    yield "mistral", sentence_piece(None, pre.Metaspace(prepend_scheme="first", split=False), start=True)

    unreachable = plain.pre_tokenize_str(" Việt")[0][0]  # no merge makes it
    llama3 = byte_level(split_then_bytes(LLAMA3_PATTERN), extra=[unreachable], start=True, ignore_merges=True)
    llama3.post_processor = processors.Sequence([processors.ByteLevel(), llama3.post_processor])
    yield "llama3", llama3

    yield "qwen2", byte_level(split_then_bytes(LLAMA3_PATTERN.replace("{1,3}", "")), normalizers.NFC())
    yield "smollm2", byte_level(pre.Sequence([pre.Digits(individual_digits=True), plain]), missing="ĄĜ")
    yield "qwen3_5", byte_level(split_then_bytes(QWEN3_5_PATTERN), normalizers.NFC())
    yield "olmo2", byte_level(then_bytes(pre.Split(Regex(LLAMA3_PATTERN), "removed", invert=True)))
    yield "gemma", gemma()
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in DEEPSEEK_V3_PATTERNS]
    yield "deepseek_v3", byte_level(then_bytes(*splits), normalizers.Sequence([]))
    yield "gpt_oss", byte_level(split_then_bytes(GPT_OSS_PATTERN), ignore_merges=True)

    # Options that no family uses.
    delimiters = then_bytes(
        pre.Split(" ", "isolated"),
        pre.Split("3", "removed"),
        pre.Split(Regex("[^;.]+"), "removed", invert=True),
        pre.Split(Regex("[ael]"), "merged_with_previous"),
        pre.Split(Regex("[^hi]"), "merged_with_previous", invert=True),
    )
    yield "delimiters", byte_level(delimiters)
    prefixed = byte_level(pre.Sequence([pre.Digits(), pre.ByteLevel(add_prefix_space=True)]))
    special = [(text, prefixed.token_to_id(text)) for text in ("<s>", "</s>")]
    prefixed.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=special)
    yield "prefix_space", prefixed
    yield "fused_unknown", sentence_piece(None, pre.Metaspace(prepend_scheme="always"), byte_fallback=False)
    literal = pre.Sequence([pre.Split(".", "isolated"), pre.Metaspace(prepend_scheme="never")])
    yield "unknown", sentence_piece(None, literal, byte_fallback=False, fuse_unk=False)


def write_lines(path, rows):
    path.write_text("[\n" + ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows) + "\n]\n")


def main():
    texts = TEXTS + mixed_texts()
    FOLDER.mkdir(exist_ok=True)
    write_lines(FOLDER / "texts.json", texts)
    (FOLDER / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizerFast", "eos_token": "</s>", "unk_token": null}\n'
    )
    for name, tokenizer in families():
        contents = json.loads(tokenizer.to_str())
        if name == "gpt2":  # as files were written before 2020
            contents["model"]["merges"] = [" ".join(merge) for merge in contents["model"]["merges"]]
            del (
                contents["model"]["type"],
                contents["model"]["ignore_merges"],
                contents["pre_tokenizer"]["use_regex"],
            )
        contents["truncation"] = {
            "direction": "Right",
            "max_length": 5,
            "strategy": "LongestFirst",
            "stride": 0,
        }
        path = FOLDER / f"{name}.json"
        path.write_text(
            json.dumps(contents, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8"
        )
        loaded = Tokenizer.from_file(str(path))
        loaded.no_truncation()
        write_lines(FOLDER / f"{name}.ids.json", [loaded.encode(text).ids for text in texts])


if __name__ == "__main__":
    main()
