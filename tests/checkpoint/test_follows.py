"""Entries whose first axis follows a table's ids."""

import numpy as np
import pytest

import embzarr
from embzarr.conformance.cases import job_state
from tests.support.damage import edit_manifest, flip_bit, manifest


def follow(path, node, leader):
    edit_manifest(path, node, lambda d: manifest(d).update(follows=leader))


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
