"""Entries whose first axis follows a table's ids."""

import json

import numpy as np
import pytest

import embzarr
from embzarr.conformance.cases import job_state
from tests.support.damage import edit_manifest, flip_bit, manifest


def follow(path, node, leader):
    edit_manifest(
        path,
        node,
        lambda d: manifest(d).update(
            follows=leader, required_features=["follows", *manifest(d)["required_features"]]
        ),
    )


@pytest.fixture
def saved(path):
    ids = ["a", None, "b"]
    with embzarr.Writer(path, ids={"item": ids, "twin": ids, "third": ids, "other": ids[::-1]}) as writer:
        for key in "item", "twin", "third", "other", "bare":
            writer.add_table(key, np.ones((4, 2), np.float32))
        for key, shape in {"bias": (4,), "short": (3, 4), "scalar": ()}.items():
            writer.add_dense(key, np.ones(shape))
    follow(path, "tables/twin", "item")
    follow(path, "dense/bias", "item")
    return path


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize(
    ("node", "leader", "cause"),
    [
        ("dense/bias", "absent", "not the key of another table"),
        ("dense/bias", "short", "not the key of another table"),
        ("tables/third", "third", "not the key of another table"),
        ("dense/bias", "bare", "which has no ids"),
        ("tables/third", "twin", "which itself follows 'item'"),
        ("dense/short", "item", "that table's 4 rows"),
        ("dense/scalar", "item", "that table's 4 rows"),
        ("tables/bare", "item", "no copy of that table's ids"),
        ("tables/other", "item", "other ids"),
    ],
)
def test_verify_reports_an_entry_that_cannot_follow(saved, node, leader, cause, quick):
    assert embzarr.verify(saved, quick=quick).ok
    follow(saved, node, leader)
    (problem,) = embzarr.verify(saved, quick=quick).problems
    assert (problem.rule, problem.file) == ("ids-follows", f"{node}/zarr.json") and cause in problem.message
    assert problem.json_path == "$.attributes.embzarr.follows"


def test_state_is_checked_too(path):
    next(job_state.valid_contents()).write(path)
    for node in "run", "":
        edit_manifest(path, node, lambda d: manifest(d).update(version="1.2"))
    follow(path, "state/n-0", "absent")
    assert [(p.rule, p.table) for p in embzarr.verify(path).problems] == [("ids-follows", "state:ema/weight")]


@pytest.mark.parametrize("file", ["tables/item/zarr.json", "tables/zarr.json"])
def test_a_damaged_leader_is_not_blamed_on_its_followers(saved, file):
    flip_bit(saved / file, 9)
    assert [problem.rule for problem in embzarr.verify(saved).problems] == ["manifest-digest"]


def test_diff_pairs_the_rows_of_a_follower_by_its_leaders_ids(tmp_path):
    for name, ids, bias in (
        ("a", "xy", [1, 2]),
        ("moved", "yx", [2, 1]),
        ("left", "yx", [1, 2]),
        ("grown", "xy", [1, 2, 3]),
    ):
        with embzarr.Writer(tmp_path / name) as writer:
            writer.add_table("item", np.ones((len(bias), 2)), ids=list(ids))
            writer.add_dense(
                "bias",
                np.float32(bias),
                optimizer=embzarr.OptimizerState("adagrad", {"sum": np.float32(bias)}),
            )
        follow(tmp_path / name, "dense/bias", "item")
    assert embzarr.diff(tmp_path / "a", tmp_path / "moved").same
    found = embzarr.diff(tmp_path / "a", tmp_path / "left").differences
    assert [(each.key, each.rows.ids.tolist()) for each in found] == [("bias", ["x", "y"])] * 2
    found = embzarr.diff(tmp_path / "a", tmp_path / "grown").differences
    assert [each.message.startswith("the shape") for each in found] == [True, True]


def test_readers_show_it_and_copies_keep_it(cli, saved, tmp_path):
    embzarr.archive(saved, tmp_path / "whole")
    embzarr.archive(saved, tmp_path / "weights", weights_only=True)
    embzarr.quantize(saved, tmp_path / "small", bits=8)
    for path in saved, tmp_path / "whole", tmp_path / "weights", tmp_path / "small":
        checkpoint = embzarr.open(path)
        entries = [*checkpoint.tables.values(), *checkpoint.dense.values()]
        assert {each.key: each.follows for each in entries if each.follows} == {
            "twin": "item",
            "bias": "item",
        }
        assert embzarr.verify(path).ok
    assert "twin follows the ids of item\nbias follows the ids of item\n" in cli("info", saved).out
    assert [each["follows"] for each in json.loads(cli("info", saved, "--json").out)["dense"]] == [
        "item",
        None,
        None,
    ]
    follow(saved, "tables/third", "item")
    assert "third: it follows the ids of 'item' in A and of None in B" in str(
        embzarr.diff(saved, tmp_path / "whole")
    )
