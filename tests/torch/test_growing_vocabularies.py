"""A delta costs what changed, also as ids come and go, a table grows, or its rows are quantized."""

import random
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from torch import nn

import embzarr
from embzarr import UsageError
from embzarr.array import spliced
from embzarr.rows import id_index, splicing
from embzarr.torch import CheckpointManager, load, save
from tests.support.reads import bytes_read, size_of


def build(rows, dim=16):
    return nn.ModuleDict({"user": nn.Embedding(rows, dim).requires_grad_(False)})


def table(path):
    return embzarr.open(path).tables["user"]


def delta_of(path):
    return table(path).__embzarr_entry__().own.delta


@pytest.fixture(scope="module")
def million(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("million"), [f"user-{n * 7919}" for n in range(10**6)]
    save(folder / "base", model := build(10**6 + 1000, dim=4), ids={"user": ids})
    return folder, model, ids


@pytest.mark.parametrize("change", ["added", "replaced", "removed"])
def test_a_hundred_ids_among_a_million_cost_under_100_kb(million, change):
    folder, model, ids = million
    ids, rows = list(ids), random.Random(0).sample(range(10**6), 100)
    if change == "added":
        rows = range(10**6, 10**6 + 100)
        ids += [None] * 100
    for row in rows:
        ids[row] = None if change == "removed" else f"new-{row}"
    save(folder / change, model, ids={"user": ids}, base=folder / "base")
    assert size_of(folder / change) < 100_000
    asked = [row for row in (0, 123_456, *rows[:2]) if ids[row]]
    with bytes_read() as read:
        assert table(folder / change).rows_of(ids[asked[-1]]) == asked[-1]
    assert read.total < 250_000
    assert table(folder / change).rows_of([ids[row] for row in asked]).tolist() == asked
    assert table(folder / change).ids[: len(ids)].tolist() == ids


KINDS = {
    "strings": lambda n: "\xe9" * (n % 5) + str(n),
    "signed": lambda n: n * 0x9E3779B97F4A7C15 % 2**64 - 2**63,
    "unsigned": lambda n: n * 0x9E3779B97F4A7C15 % 2**64,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_any_change_of_ids_and_rows_reads_back(tmp_path, monkeypatch, kind, seed):
    monkeypatch.setattr(spliced, "_BLOCK", 3)
    monkeypatch.setattr(spliced, "_SPARE_ELEMENTS", 0)
    monkeypatch.setattr(splicing, "_FILE_BYTES", 0)
    monkeypatch.setattr(id_index, "_COMPARED_IDS", 16)
    chance, fresh = random.Random(seed), map(KINDS[kind], range(1, 10**6))
    ids, model, splices = [next(fresh) for _ in range(900)], build(1000), 0
    save(tmp_path / "base", model, ids={"user": ids})
    for step in range(8):
        row, change = chance.randrange(len(ids)), chance.choice(["add", "replace", "remove", "shift", "grow"])
        if change == "grow":
            model, old = build(len(model.user.weight) + 30), model
            model.user.weight[:-30] = old.user.weight
        if change in ("add", "grow"):
            ids += [next(fresh) for _ in range(5)]
        elif change == "shift":
            ids.append(ids.pop(row))
        else:
            ids[row] = next(fresh) if change == "replace" else None
        model.user.weight[row] += 1
        save(path := tmp_path / str(step), model, ids={"user": ids}, base=tmp_path / "base")
        embzarr.write(
            whole := tmp_path / f"whole-{step}", {"user.weight": model.user.weight}, ids={"user.weight": ids}
        )
        ours, theirs = (
            next(iter(embzarr.open(each).tables.values())).__embzarr_entry__() for each in (path, whole)
        )
        assert embzarr.verify(path).ok and ours.entry.ids == theirs.entry.ids
        for name, expected in theirs.arrays().items():
            values = expected.read(expected.whole)
            assert np.array_equal(ours.array(name).read(expected.whole), values)
            places = np.array(chance.choices(range(len(values)), k=40))
            assert np.array_equal(ours.array(name).take(places), values[places])
        assert delta_of(path).patched
        splices += len(delta_of(path).spliced)
    assert splices >= 8


def test_strings_that_share_a_key_are_not_taken_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(id_index, "string_keys", lambda encoded: np.array([int(s[1:]) for s in encoded]))
    ids = [f"a{n:09}" for n in range(5000)]
    save(tmp_path / "base", model := build(5000), ids={"user": ids})
    ids[77] = f"b{77:09}"
    save(tmp_path / "delta", model, ids={"user": ids}, base=tmp_path / "base")
    assert table(tmp_path / "delta").ids.tolist() == ids


def test_a_grown_table_stores_its_new_rows_and_resumes(tmp_path):
    def trained(rows, source=None):
        model = nn.ModuleDict({"user": nn.Embedding(rows, 16, sparse=True)})
        optimizer = torch.optim.Adagrad(model.parameters())
        if source:
            load(source, model, optimizer, grow=True)
        model.user(torch.tensor([3, rows - 1])).sum().backward()
        optimizer.step()
        return model, optimizer

    save(tmp_path / "base", *trained(20_000))
    save(tmp_path / "delta", *(grown := trained(20_100, tmp_path / "base")), base=tmp_path / "base")
    assert delta_of(tmp_path / "delta")[2:4] == (101, 20_000) and size_of(tmp_path / "delta") < 30_000
    assert np.array_equal(table(tmp_path / "delta").weight[:], grown[0].user.weight.detach())
    assert np.array_equal(table(tmp_path / "delta").weight.to_dask().compute(), grown[0].user.weight.detach())
    assert np.array_equal(
        table(tmp_path / "delta").optimizer.state["sum"][:], *(s["sum"] for s in grown[1].state.values())
    )
    embzarr.archive(tmp_path / "delta", tmp_path / "whole")
    assert embzarr.diff(tmp_path / "delta", tmp_path / "whole").same


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("source", ["delta", "full"])
def test_a_quantized_delta_has_only_the_rows_that_changed(tmp_path, bits, source):
    ids, model = [f"u{n}" for n in range(50_000)], build(50_000, dim=64)
    save(tmp_path / "base", model, ids={"user": ids})
    model.user.weight[[5, 40_000]] *= 2
    ids[5] = "newcomer"
    save(tmp_path / "new", model, ids={"user": ids}, base=tmp_path / "base" if source == "delta" else None)
    embzarr.quantize(tmp_path / "base", tmp_path / "small-base", bits=bits)
    with bytes_read() as read:
        report = embzarr.quantize(
            tmp_path / "new", tmp_path / "small", bits=bits, base=tmp_path / "small-base"
        )
    assert source == "full" or read.total < 100_000
    whole = embzarr.quantize(tmp_path / "new", tmp_path / "whole", bits=bits)
    assert 0 < report.tables[0].max_error <= whole.tables[0].max_error
    assert delta_of(tmp_path / "small").rows == 2 and size_of(tmp_path / "small") < 25_000
    assert embzarr.verify(tmp_path / "small").ok and embzarr.diff(tmp_path / "small", tmp_path / "whole").same
    with pytest.raises(UsageError, match=f"quantized to {bits} bits"):
        embzarr.quantize(tmp_path / "new", tmp_path / "wrong", bits=bits, base=tmp_path / "base")


class Watched(Sequence):
    reads = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.reads += len(found := list(range(10))[index])
        return found


def test_ids_are_not_read_until_a_step_is_due(tmp_path):
    with CheckpointManager(tmp_path, build(10), every=5) as manager:
        ids = Watched()
        assert not any(manager.save(step, ids={"user": ids}) for step in (1, 2, 3, 4)) and not ids.reads
        manager.save(5)
    assert table(tmp_path / "step-5").ids.tolist() == list(range(10))


def test_ids_that_are_refused_do_not_give_way_to_older_ones(tmp_path):
    with CheckpointManager(tmp_path, build(3), every=2, ids={"user": [1, 2, 3]}) as manager:
        manager.save(1, ids={"user": [7, 7]})
        for step in (2, 4):
            with pytest.raises(UsageError, match="repeated"):
                manager.save(step)
        manager.save(6, ids={"user": [7, 8]})
    assert table(tmp_path / "step-6").ids.tolist() == [7, 8, None]


def test_only_ids_near_those_that_changed_are_encoded_again(tmp_path, monkeypatch):
    encoded, ids = [], [f"u{n}" for n in range(100_000)]
    monkeypatch.setattr(
        id_index, "encode", lambda s, key, real=id_index.encode: encoded.append(len(s)) or real(s, key)
    )
    with CheckpointManager(tmp_path, build(100_100, dim=2), incremental=True) as manager:
        manager.save(1, ids={"user": ids})
        encoded.clear()
        ids[5000] = "other"
        ids += [f"new{n}" for n in range(100)]
        manager.save(2, ids={"user": ids})
        assert sum(encoded) <= 400
        with pytest.raises(UsageError, match="'u9' is repeated, in rows 9 and 5000"):
            manager.save(3, ids={"user": [*ids[:5000], "u9", *ids[5001:]]})
    assert table(tmp_path / "step-2").ids.tolist() == ids and embzarr.verify(tmp_path / "step-2").ok
