"""Corpora of random tokens in Megatron's format, and jobs that train on them."""

import json
import random
import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

VOCABULARY = 256
DOCUMENTS_IN_A_FILE = 250_000
UINT16 = 8  # Megatron's code


def write_corpus(folder: Path, documents: int, mean_length: int) -> Path:
    """Its files differ in their tokens, and share their lengths."""
    folder.mkdir(parents=True)
    chance = random.Random(0)
    count = min(documents, DOCUMENTS_IN_A_FILE)
    lengths = array("i", (chance.randint(2, 2 * mean_length - 2) for _ in range(count)))
    offsets = array("q", accumulate((2 * length for length in lengths[:-1]), initial=0))
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, UINT16, count, count + 1)
    index += lengths.tobytes() + offsets.tobytes() + array("q", range(count + 1)).tobytes()
    tokens = bytearray(2 * sum(lengths))
    for number in range(documents // count):
        tokens[::2] = chance.randbytes(len(tokens) // 2)
        (folder / f"{number:04}.bin").write_bytes(tokens)
        (folder / f"{number:04}.idx").write_bytes(index)
    return folder


def write_job(folder: Path, corpus: Path, width: int, layers: int, length: int) -> Path:
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "max_position_embeddings": length,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    job = {
        "device": "cpu",
        "model": {"config": config},
        "data": {"train": str(corpus), "sequence_length": length},
        "optimizer": {"schedule": "constant"},
    }
    (folder / "job.yaml").write_text(json.dumps(job))  # JSON is YAML
    return folder / "job.yaml"


def steps_of(run: Path) -> Sequence[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
