"""Ids that a save refuses never leave a later checkpoint with stale ids, or with none."""

import pytest
import torch
from torch import nn

import embzarr
from embzarr import UsageError
from embzarr.torch import CheckpointManager, load, save
from tests.support.ranks import on_ranks

OLD, NEW = [1, 2, 3], [7, 8, 9]


def tables(names):
    return nn.ModuleDict({name: nn.Embedding.from_pretrained(torch.ones(3, 2)) for name in names})


def ids_in(path):
    return [table.ids.tolist() for table in embzarr.open(path).tables.values()]


@pytest.mark.parametrize(
    ("refused", "message", "remedy"),
    [
        ({"a": NEW}, "had the same ids", {"b": "a"}),
        ({"a": [*NEW, 10], "b": "a"}, "3 rows", {"a": NEW}),
        ({"a": NEW, "b": "typo"}, "no table 'typo'", {"b": "a"}),
    ],
)
def test_saves_are_refused_until_the_ids_are_mended(tmp_path, refused, message, remedy):
    with CheckpointManager(tmp_path, tables("ab"), ids={"a": OLD, "b": OLD}) as manager:
        manager.save(1)
        with pytest.raises(UsageError, match=message):
            manager.save(2, ids=refused)
        with pytest.raises(UsageError, match=message):
            manager.save(3)
        manager.save(4, ids=remedy)
    assert ids_in(tmp_path / "step-4") == [NEW, NEW]


@pytest.mark.parametrize(("name", "message"), [("typo", "no table"), ("a.weight", "named twice")])
def test_a_wrong_name_is_refused_once_and_the_other_ids_still_count(tmp_path, name, message):
    with CheckpointManager(tmp_path, tables("a"), ids={"a": OLD}) as manager:
        manager.save(1)
        with pytest.raises(UsageError, match=message):
            manager.save(2, ids={"a": NEW, name: NEW})
        manager.save(3)
    assert ids_in(tmp_path / "step-3") == [NEW]


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_a_table_cannot_follow_its_own_follower(tmp_path, names):
    save(tmp_path / "1", model := tables(names), ids=dict.fromkeys(names, "a") | {"a": OLD})
    with pytest.raises(UsageError, match="follow itself"):
        save(tmp_path / "2", model, ids={"a": "b"})
    save(tmp_path / "3", model)
    assert ids_in(tmp_path / "3") == [OLD] * len(names)

    with pytest.raises(UsageError, match="follow itself"):
        load(tmp_path / "1", model, ids={"a": "b"})


def test_a_wrong_name_is_refused_once_on_every_rank(tmp_path):
    @on_ranks(2)
    def _():
        with CheckpointManager(tmp_path, tables("a"), background=False) as manager:
            with pytest.raises(UsageError, match="no table"):
                manager.save(1, ids={"a": NEW, "typo": NEW})
            manager.save(2)

    assert ids_in(tmp_path / "step-2") == [NEW]
