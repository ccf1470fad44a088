"""Checkpoints that format 1.0 was released with. If one fails here, the code is wrong, never the files."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import embzarr
from embzarr.conformance.cases.content import SLOTS, WIDTHS
from embzarr.format import tagged
from embzarr.format.optimizer import same_value
from embzarr.torchrec import load
from tests.conformance import frozen_models
from tests.support.damage import manifest
from tests.support.models import SHARDINGS
from tests.support.ranks import on_ranks
from tests.torchrec import test_managed_collision as collision

FROZEN = Path(__file__).parents[2] / "conformance/frozen/1.0"
NAMES = sorted(folder.name for folder in FROZEN.iterdir() if folder.is_dir())
# Pinned here, so that regenerating the list together with the files fails too.
SUMS_SHA256 = "35a230421897fd8d3b076e9c335289681ab8af51b377b8d360f9acdc73954862"


def frozen(name):
    """The checkpoint's path, and the facts and arrays that it was made from."""
    with np.load(FROZEN / name / "expected.npz") as arrays:
        return (
            FROZEN / name / "checkpoint",
            json.loads((FROZEN / name / "expected.json").read_bytes()),
            dict(arrays),
        )


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def whole(source):
    return source.read(source.whole)


def bits(array):
    values = np.asarray(array)
    return values.dtype, values.shape, values.tobytes()


def assert_unchanged(folder, sums_sha256):
    sums = folder / "SHA256SUMS"
    assert sha256(sums) == sums_sha256
    listed = {line[66:]: line[:64] for line in sums.read_text().splitlines()}
    files = (file for file in folder.rglob("*") if file.is_file() and file != sums)
    assert {file.relative_to(folder).as_posix(): sha256(file) for file in files} == listed


def test_no_file_was_changed_added_or_removed():
    assert_unchanged(FROZEN, SUMS_SHA256)


def check_optimizer(stored, expected):
    assert (stored.optimizer is None) == (expected is None), stored.key
    if found := stored.optimizer:
        assert (found.kind, found.step) == (expected["kind"], expected["step"]), stored.key
        assert {name: list(b) for name, b in found.column_bounds.items()} == expected["column_bounds"]
        for name, value in expected["hyperparameters"].items():
            assert same_value(found.hyperparameters[name], value), name
        assert (
            expected["values"].items()
            <= stored.__embzarr_entry__().entry.optimizer.to_json()["values"].items()
        )


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_whole(name):
    path, facts, arrays = frozen(name)
    assert embzarr.verify(path).problems == []
    checkpoint = embzarr.open(path)
    assert (checkpoint.version, checkpoint.step) == ("1.0", facts["step"])
    assert checkpoint._run.managed_as == facts["managed_as"]
    assert tagged.encode(checkpoint.metadata, "metadata") == facts["metadata"]
    assert tagged.encode_each(checkpoint.extra_state, "extra_state") == facts["extra_state"]
    assert (set(checkpoint.tables), set(checkpoint.dense)) == (set(facts["tables"]), set(facts["dense"]))

    found = {}
    for key, stored in {**checkpoint.tables, **checkpoint.dense}.items():
        expected = (facts["tables"] | facts["dense"])[key]
        assert (stored.dtype, list(stored.aliases)) == (expected["dtype"], expected["aliases"])
        check_optimizer(stored, expected["optimizer"])
        found[f"{key}/values"] = bits(stored)
        for slot, values in stored.optimizer.state.items() if stored.optimizer else ():
            found[f"{key}/optimizer/{slot}"] = bits(values)
    for key, table in checkpoint.tables.items():
        expected, id_map = facts["tables"][key], table.__embzarr_entry__().entry.row_space
        assert (table.name, list(table.features)) == (expected["name"], expected["features"])
        assert (table.sharding.type, table.__embzarr_entry__().entry.bits) == (
            expected["sharding"],
            expected.get("bits"),
        )
        assert id_map.has_slots == ("id_map" in expected)
        if id_map.has_slots:
            assert expected["id_map"].items() <= id_map.to_json().items()
            found |= {
                f"{key}/id_map/{part}": bits(whole(table.__embzarr_entry__().array(f"id_map/{part}")))
                for part in id_map.arrays
            }
        if (ids := arrays.pop(f"{key}/lookup/ids", None)) is not None:
            found[f"{key}/lookup/values"] = bits(table.weight[table.rows_of(ids)])
    assert found == {key: bits(values) for key, values in arrays.items()}


@pytest.mark.parametrize("name", frozen_models.JOBS)
def test_it_loads_under_another_plan(name):
    path, facts, arrays = frozen(name)

    @on_ranks(3)
    def _():
        job = frozen_models.job(name, "row_wise" if name == "lamb" else "table_wise", seed=1)
        assert job.load_quietly(path).step == facts["step"]
        for key, values in job.values().items():
            np.testing.assert_array_equal(values, arrays[f"{key}/values"])
        for table in job.tables:
            slots = [values for key, values in arrays.items() if key.startswith(f"{job.key(table.name)}/opt")]
            for position, saved in enumerate(slots):
                # Column blocks of one width merge into their mean.
                merged = saved if saved.shape[1] == table.dim else saved.mean(1, np.float64, keepdims=True)
                np.testing.assert_array_equal(job.state(table.name, position), merged.astype(np.float32))


def test_dense_state_loads_into_one_process():
    path, _, arrays = frozen("modules")
    model, optimizers = frozen_models.modules(1)
    load(path, model, optimizers)
    state = model.state_dict()
    assert state.pop("assorted._extra_state") == {0: (1.5, float("inf"))}
    arrays["out.weight/values"] = arrays["bags.embedding_bags.t.weight/values"]
    for key, value in state.items():
        assert bits(value.float() if value.dtype == torch.bfloat16 else value) == bits(
            arrays[f"{key}/values"]
        )
    square_avg = optimizers[1].state[model["assorted"].scale]["square_avg"]
    assert bits(square_avg) == bits(arrays["assorted.scale/optimizer/square_avg"])


def test_raw_ids_find_their_embeddings_on_more_shards():
    path, facts, arrays = frozen("sorted-map")
    (key,) = facts["tables"]

    @on_ranks(3)
    def _():
        report = load(path, model := collision.build())
        assert "ids re-routed" in str(report)
        found = collision.embeddings(model, torch.from_numpy(arrays[f"{key}/lookup/ids"]))
        assert bits(found) == bits(arrays[f"{key}/lookup/values"])


def test_a_hashed_map_loads_on_more_ranks():
    path, facts, arrays = frozen("hashed-map")
    (key,) = facts["tables"]
    parts = {"identities": "raw_ids", "metadata": "metadata", "runtime_meta": "runtime_meta_0"}

    @on_ranks(3)
    def _():
        load(path, model := frozen_models.hashed_map())
        buffers = {name.rpartition("_hash_zch_")[2]: v for name, v in collision.buffers(model).items()}
        np.testing.assert_array_equal(buffers[key], arrays[f"{key}/values"])
        for buffer, part in parts.items():
            np.testing.assert_array_equal(buffers[buffer][:, 0], arrays[f"{key}/id_map/{part}"])


def test_together_they_cover_the_format():
    def documents(pattern):
        return [json.loads(file.read_bytes()) for file in FROZEN.glob(f"*/checkpoint/{pattern}/zarr.json")]

    runs, tables, dense = ([*map(manifest, documents(pattern))] for pattern in ("run", "tables/*", "dense/*"))
    arrays = [document for document in documents("**") if document["node_type"] == "array"]
    optimizers = [entry["optimizer"] for entry in tables + dense if entry["optimizer"]]
    slots = [(name, slot) for optimizer in optimizers for name, slot in optimizer["slots"].items()]

    assert {table["sharding"]["type"] for table in tables} == {*SHARDINGS, "unsharded"}
    assert {optimizer["kind"] for optimizer in optimizers} > set(SLOTS)
    assert {optimizer["fused"] for optimizer in optimizers} == {True, False, None}
    assert any(optimizer["values"] for optimizer in optimizers)
    assert {name for name, _ in slots} > {"momentum_buffer", "prev_iter", "row_counter"}
    assert any(len(slot.get("column_bounds", ())) > 2 for _, slot in slots)
    assert {entry["dtype"] for entry in tables + dense} == set(WIDTHS)
    assert {table["encoding"].get("bits") for table in tables} == {None, 8, 4, 2}
    assert {table["row_space"].get("scheme") for table in tables} == {None, "sorted", "hashed"}
    assert any(len(table["required_features"]) == 2 for table in tables)
    assert any(not entry["shape"] for entry in dense) and any(0 in table["shape"] for table in tables)
    assert any(entry["key"].startswith("optimizer:") for entry in dense)
    assert any(
        listing.get("aliases") for index in documents("tables") for listing in manifest(index)["entries"]
    )
    assert any(run.get("managed_as") for run in runs) and any(run["extra_state"] for run in runs)
    assert all(f'"{tag}"' in json.dumps(runs) for tag in ("$float", "$int", "$tuple", "$map", "$counter"))
    several_files = [array for array in arrays if len(manifest(array)["files"]["sizes"]) > 1]
    second_codecs = {array["codecs"][0]["configuration"]["codecs"][1]["name"] for array in several_files}
    assert second_codecs == {"crc32c", "zstd", "blosc"}
    assert {manifest(array)["crc_table"] for array in arrays} == {True, False}
    assert {"sha256" in manifest(array)["files"] for array in arrays} == {True, False}
