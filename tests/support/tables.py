"""Checkpoints with the kinds of table that the public writer does not make."""

from dataclasses import replace

import numpy as np

from embzarr.array.source import InMemory
from embzarr.checkpoint.builder import Builder
from embzarr.checkpoint.given import UserArray, table_entry, with_optimizer
from embzarr.format.root import RunRecord
from embzarr.format.row_space import IdMap

FREE = 2**63 - 1
# Two shards of four rows. Raw ids 0 and 1 are also valid slots, but live in others.
RAW_IDS = np.array([-(2**63), -7, 1, FREE, 0, 2**53 + 1, FREE, FREE])
MAP_ROWS = np.array([1, 0, 2, 3, 6, 4, 5, 7])
SLOT_VALUES = np.arange(16, dtype=np.float32).reshape(8, 2)


def add(builder, key, weight, optimizer=None, more=None, **changes):
    """`changes` are to the table's entry, and `more` has the arrays that they call for."""
    source = UserArray(weight, key)
    entry = replace(table_entry(key, source.shape, source.dtype, ()), **changes)
    entry, sources = with_optimizer(entry, source, optimizer)
    builder.write(
        entry, sources | {name: InMemory(values, values.dtype.name) for name, values in (more or {}).items()}
    )


def write_slots(path, raw_ids=RAW_IDS, rows=MAP_ROWS, bounds=(0, 4, 8), weight=SLOT_VALUES, **options):
    arrays = {"raw_ids": raw_ids} | ({} if rows is None else {"rows": rows})
    parameters = {"hashes_input": options.pop("hashes_input", False), **options.pop("parameters", {})}
    scheme = "hashed" if rows is None else "sorted"
    id_map = IdMap(scheme, bounds, options.pop("free_id", FREE), dict.fromkeys(arrays, "int64"), parameters)
    more = {f"id_map/{name}": np.asarray(values, np.int64) for name, values in arrays.items()}
    with Builder(path, RunRecord.checked(None, None)) as builder:
        add(builder, "t", weight, more=more, row_space=id_map, **options)
    return path


def write_quantized(path, bits, rows=40, dim=7):
    """Returns the values that the table `t` stands for, worked out one by one."""
    random = np.random.default_rng(bits)
    levels = random.integers(0, 2**bits, (rows, dim))
    scale, bias = random.normal(size=(2, rows)).astype(np.float16)
    codes = np.zeros((rows, -(-dim * bits // 8)), np.uint8)
    for column in range(dim):
        codes[:, column * bits // 8] |= (levels[:, column] << (column * bits % 8)).astype(np.uint8)
    values = levels.astype(np.float32) * scale[:, None] + bias[:, None]
    with Builder(path, RunRecord.checked(None, None)) as builder:
        add(builder, "t", values, more={"codes": codes, "scale": scale, "bias": bias}, bits=bits)
    return values
