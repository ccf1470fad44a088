"""`ids=` on plain modules."""

import pytest
import torch
from torch import nn

import embzarr
from embzarr import MismatchError, UsageError
from embzarr.torch import CheckpointManager, load, save
from tests.support.cuda import tensors_on_gpu

OLD, NEW = ["007", "7", "ada", "bob"], ["cy", "bob", "7", "dee", "007"]


def build(rows):
    model = nn.ModuleDict({"user": nn.Embedding(rows, 3)})
    optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)
    model.user.weight.grad = torch.rand(rows, 3)
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("on_gpu", [False, True])
def test_rows_and_their_state_move_to_where_their_ids_are(path, on_gpu):
    save(path, *(old := build(4)), ids={"user": OLD})
    model, optimizer = build(5)
    expected, sums = model.user.weight.data.clone(), torch.full((5, 3), 0.5)
    expected[[1, 2, 4]] = old[0].user.weight.data[[3, 1, 0]]
    sums[[1, 2, 4]] = old[1].state[old[0].user.weight]["sum"][[3, 1, 0]]
    with tensors_on_gpu(0) if on_gpu else torch.no_grad():
        report = load(path, model, optimizer, ids={"user": NEW})
    assert torch.equal(model.user.weight, expected) and torch.equal(
        optimizer.state[model.user.weight]["sum"], sums
    )
    assert report.ids == {"user.weight": (3, 2, 1)} and "3 kept, 2 new, 1 dropped" in report._repr_html_()


def test_wrong_ids_are_refused_before_anything_is_written_or_changed(tmp_path):
    model, _ = build(4)
    for ids, message in [
        ({"user": NEW}, "5 ids for 4 rows"),
        ({"user": [1, 2, 1, 3]}, "repeated"),
        ({"usr": OLD}, "no table 'usr'"),
        (OLD, "must be a dict"),
    ]:
        with pytest.raises(UsageError, match=message):
            save(tmp_path / "c", model, ids=ids)
    assert not list(tmp_path.iterdir())
    save(tmp_path / "none", model)
    save(tmp_path / "strings", model, ids={"user": OLD})
    for name, message in [("none", "has no ids"), ("strings", "saved ids are strings")]:
        with pytest.raises(MismatchError, match=message):
            load(tmp_path / name, model, ids={"user": range(4)})
    with pytest.raises(MismatchError, match="none of its ids.*'007'"):
        load(tmp_path / "strings", model, ids={"user": list("wxyz")})


def test_a_manager_copies_its_ids_restores_by_them_and_takes_new_ones(tmp_path):
    given, (old, _) = list(OLD), build(4)
    with CheckpointManager(tmp_path, old, ids={"user": given}) as manager:
        given.reverse()
        manager.save(1)
        manager.save(2, ids={"user": given})
        manager.save(3)
    saved = [embzarr.open(tmp_path / f"step-{step}").tables["user"].ids.tolist() for step in (1, 2, 3)]
    assert saved == [OLD, given, given]
    CheckpointManager(tmp_path, new := build(4)[0], ids={"user": OLD}).restore()
    assert torch.equal(new.user.weight, old.user.weight.flip(0))
