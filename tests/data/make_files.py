"""Writes files/, with the libraries that users write such files with.

Needs pyarrow, h5py and zstandard. files/format-1.h5 is not made here: `strata data prepare` wrote it once,
and it must never be replaced.
"""

import gzip
import json
import struct
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

FOLDER = Path(__file__).with_name("files")


def exchange(number: int) -> dict:
    arguments = {"place": "Köln"} if number % 2 else {"days": 2.0, "metric": True}
    call = {"type": "function", "function": {"name": "depth", "arguments": arguments}}
    answer = {"tool_calls": [call]} if number % 3 == 0 else {"content": f'Answer "{number}"\n😀'}
    messages = [{"role": "user", "content": f"Question {number % 4}"}, {"role": "assistant", **answer}]
    return {"messages": messages, "source": f"set {number % 2}"}


rows = [exchange(number) for number in range(7)]
lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
(FOLDER / "chat.jsonl").write_bytes(lines)
halves = lines[:500], lines[500:]  # two members, as `cat` and parallel compressors make
(FOLDER / "chat.jsonl.gz").write_bytes(b"".join(gzip.compress(half, mtime=0) for half in halves))
(FOLDER / "chat.jsonl.zst").write_bytes(b"".join(zstandard.compress(half) for half in halves))
(FOLDER / "long.txt.gz").write_bytes(
    gzip.compress("é 😀\r\n".encode("utf-16")[:2] + "é 😀\r\n".encode("utf-16-le") * 50_000, mtime=0)
)
(FOLDER / "long.txt.zst").write_bytes(zstandard.compress("é 😀\r\n".encode() * 50_000))

table = pa.Table.from_pylist(rows)
table = table.set_column(1, "source", table["source"].dictionary_encode())
table = table.append_column("thumbnail", pa.array([b"\xff\x00"] * len(rows)))
pq.write_table(
    table, FOLDER / "chat.parquet", row_group_size=4, write_statistics=False, write_page_checksum=True
)
with pa.ipc.new_stream(FOLDER / "chat.arrow", table.schema) as writer:
    writer.write_table(table)
tokens = pa.table(
    {"input_ids": pa.array([[1, 2, 3], [4, 5]], pa.large_list(pa.uint16())), "labels": [[-100, 2, 3], None]}
)
pq.write_table(tokens, FOLDER / "tokens.parquet", compression="zstd", data_page_version="2.0")

# Text as bytes with no annotation, as Impala and Hive wrote it, in a list of the newer layout.
turn = pa.struct({"role": pa.binary(), "content": pa.large_binary()})
turns = [{"role": b"user", "content": "Köln?".encode()}, {"role": b"assistant", "content": b"Yes."}]
plain = pa.table({"messages": pa.array([turns], pa.list_view(turn)), "thumbnail": [b"\xff\x00"]})
pq.write_table(plain, FOLDER / "bytes.parquet", write_statistics=False)

# A seed for fuzzing: 12 ids of 2 bytes in three sequences and two documents.
index = struct.pack("<QBQQ3i3q3q", 1, 8, 3, 3, 5, 3, 4, 0, 10, 16, 0, 2, 3)
(FOLDER / "megatron.idx").write_bytes(b"MMIDIDX\0\0" + index)

with h5py.File(FOLDER / "rows.h5", "w", libver="v108") as file:
    file["input_ids"] = np.array([[1, 2, 3], [4, 5, 0]], dtype=">u2")
    file["labels"] = np.array([[-100, 2, 3], [4, 5, -100]])
    file["attention_mask"] = np.array([[True, True, True], [True, True, False]])
with h5py.File(FOLDER / "flat.h5", "w", libver="v108") as file:
    file.create_dataset("input_ids", data=[1, 2, 3, 4, 5], compression="gzip")
    file["labels"] = [-100, 2, 3, 4, 5]
    file["offsets"] = [0, 3, 5]
