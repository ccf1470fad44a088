"""`ids=` on plain modules."""

import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

import embzarr
from embzarr import InvalidCheckpointError, MismatchError, UsageError
from embzarr.torch import CheckpointManager, load, save
from tests.support.damage import flip_bit
from tests.support.ranks import on_ranks

OLD, NEW = ["007", "7", "ada", "bob"], ["cy", "bob", "7", "dee", "007"]


def build(rows):
    model = nn.ModuleDict({"user": nn.Embedding(rows, 3)})
    optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)
    model.user.weight.grad = torch.rand(rows, 3)
    optimizer.step()
    return model, optimizer


def test_rows_and_their_state_move_to_where_their_ids_are(path):
    save(path, *(old := build(4)), ids={"user": OLD})
    model, optimizer = build(5)
    expected, sums = model.user.weight.data.clone(), torch.full((5, 3), 0.5)
    expected[[1, 2, 4]] = old[0].user.weight.data[[3, 1, 0]]
    sums[[1, 2, 4]] = old[1].state[old[0].user.weight]["sum"][[3, 1, 0]]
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


def vectors(path, name="user"):
    table = embzarr.open(path).tables[name]
    return {each: table[row].tolist() for row, each in enumerate(table.ids.tolist()) if each is not None}


WAYS = {
    "a load by row": lambda manager, model, old: load(old, model),
    "a load by id": lambda manager, model, old: load(old, model, ids={"user": OLD[1:] + OLD[:1]}),
    "a load into a wrapper": lambda manager, model, old: load(old, nn.DataParallel(model)),
    "a load into a part": lambda manager, model, old: load(old, model.user, rename={"user.": ""}),
    "a restore": lambda manager, model, old: manager.restore(),
    "a restore by row": lambda manager, model, old: manager.restore(ids=None),
    "a restore under other ids": lambda manager, model, old: manager.restore(ids={"user": OLD[2:] + OLD[:2]}),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("own", [None, OLD[::-1]])
def test_whatever_saves_next_labels_each_row_with_its_own_id(tmp_path, way, own):
    with CheckpointManager(tmp_path / "job", build(4)[0], ids={"user": OLD}) as manager:
        manager.save(1)
    expected, model = vectors(old := tmp_path / "job/step-1"), build(4)[0]
    near, far = (CheckpointManager(tmp_path / n, model, ids=own and {"user": own}) for n in ("job", "far"))
    WAYS[way](near, model, old)
    shutil.rmtree(old)
    save(tmp_path / "plain", model)
    far.save(2), near.save(2), near.wait()
    assert [vectors(tmp_path / name) for name in ("plain", "far/step-2", "job/step-2")] == [expected] * 3
    assert near.ids["user"] == far.ids["user"] == list(vectors(tmp_path / "plain"))


def test_ids_that_a_save_is_given_win_in_every_manager_whether_or_not_it_is_due(tmp_path):
    model = build(5)[0]
    near, far = (
        CheckpointManager(tmp_path / n, model, ids={"user": OLD}, every=e)
        for n, e in [("near", 9), ("far", 1)]
    )
    assert not near.save(1, ids={"user": NEW})
    far.save(1)
    assert far.restore().ids["user.weight"] == (5, 0, 0) and far.ids["user"] == NEW
    save(tmp_path / "none", model, ids={"user": None})
    assert embzarr.open(tmp_path / "none").tables["user"].ids is None and "user" not in far.ids


def test_a_vocabulary_that_has_grown_comes_back_whole(tmp_path):
    grown, first = [None, *OLD, None, "eve"], build(10)
    with CheckpointManager(tmp_path, *first, ids={"user": grown[:3]}) as manager:
        manager.save(1, ids={"user": grown})
    job = build(10)
    with pytest.raises(MismatchError, match=r"3 of its saved ids.*'ada'.*manager\.ids.*evict=True"):
        CheckpointManager(tmp_path, *job, ids={"user": grown[:3]}).restore()
    with pytest.raises(MismatchError, match=r"5 of its saved ids.*from manager\.ids$"):
        CheckpointManager(tmp_path, *job, ids={"user": []}).restore(evict=True)
    manager = CheckpointManager(tmp_path, *job)
    assert manager.restore().saved_ids["user"] == manager.ids["user"] == grown
    assert torch.equal(job[0].user.weight, first[0].user.weight)

    report = CheckpointManager(tmp_path, *(job := build(10)), ids={"user": [None, "eve"]}).restore(evict=True)
    assert report.ids["user.weight"] == (1, 0, 4) and report.saved_ids["user"] == grown
    # Row 0 has no id, and may be the one that unknown ids are trained in.
    assert torch.equal(job[0].user.weight[:2], first[0].user.weight[[0, 6]])


def test_a_rollback_forgets_what_the_ids_of_later_steps_had_learnt(tmp_path):
    model, optimizer = build(6)
    before = model.user.weight.detach().clone()
    with CheckpointManager(tmp_path, model, optimizer, ids={"user": OLD}) as manager:
        manager.save(1)
        model.user.weight.data[:] = torch.nan
        manager.save(2, ids={"user": [*OLD, "eve"]})
        manager.restore(step=1)
    assert torch.equal(model.user.weight, before)


def test_a_load_that_fails_while_rows_move_leaves_no_ids_to_save(tmp_path):
    model = build(4)[0]
    for name in ("good", "bad"):
        save(tmp_path / name, model, ids={"user": OLD})
    flip_bit(tmp_path / "bad/tables/user/weight/c.0.0", 0)
    with pytest.raises(InvalidCheckpointError):
        load(tmp_path / "bad", model, ids={"user": OLD[::-1]})
    with pytest.raises(UsageError, match="load that failed"):
        save(tmp_path / "mixed", model)
    load(tmp_path / "good", model)
    save(tmp_path / "again", model)
    assert vectors(tmp_path / "again") == vectors(tmp_path / "good")


def test_a_rank_that_was_given_no_ids_reads_them_from_a_checkpoint_that_is_still_there(tmp_path):
    @on_ranks(2)
    def found():
        torch.manual_seed(0)
        with CheckpointManager(tmp_path, build(6)[0], keep_last=1) as manager:
            manager.save(1, ids=None if dist.get_rank() else {"user": OLD})
        with CheckpointManager(tmp_path, build(6)[0], keep_last=1) as manager:
            restored = manager.restore().saved_ids["user"], manager.ids["user"]
            manager.save(2, ids=None if dist.get_rank() else {"user": [*OLD, "eve"]})
            manager.save(3)
            return restored, manager.ids["user"]

    assert found == [((OLD, OLD), [*OLD, "eve"])] * 2


class Scorer(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.item, self.second = nn.Embedding(rows, 3), nn.Embedding(rows, 2)
        self.output, self.bias = nn.Linear(3, rows), nn.Parameter(torch.randn(rows))
        self.register_buffer("counts", torch.randn(rows))


def scorer(rows):
    model = Scorer(rows)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    (optimizer := torch.optim.Adam(model.parameters())).step()
    return model, optimizer, {"ema": AveragedModel(Scorer(rows))}


def by_row(model, optimizer, state):
    moments = {f"moment of {key}": optimizer.state[p]["exp_avg"] for key, p in model.named_parameters()}
    averages = {f"average of {key}": value for key, value in state["ema"].module.state_dict().items()}
    return {key: value.clone() for key, value in (model.state_dict() | moments | averages).items()}


FOLLOWERS = dict.fromkeys(["second", "output", "bias", "counts"], "item")


@pytest.mark.parametrize(
    ("at_save", "at_load"),
    [
        ({}, FOLLOWERS),
        ({}, {"*": "item"}),
        ({"second": OLD}, dict.fromkeys(["second", "output.weight", "output.bias", "bias", "counts"], NEW)),
        ({}, {"second": NEW, "*": "item"}),
        (FOLLOWERS, {}),
    ],
)
def test_all_that_follows_a_table_moves_with_it(tmp_path, at_save, at_load):
    old, new = scorer(4), scorer(5)
    save(tmp_path / "old", *old[:2], state=old[2], ids={"item": OLD} | at_save)
    saved, expected = by_row(*old), by_row(*new)
    for key, values in expected.items():
        values *= not key.startswith("moment")
        values[[1, 2, 4]] = saved[key][[3, 1, 0]]
    load(tmp_path / "old", *new[:2], state=new[2], ids={"item": NEW} | at_load)
    torch.testing.assert_close(by_row(*new), expected, rtol=0, atol=0)

    save(tmp_path / "new", *new[:2], state=new[2])
    checkpoint = embzarr.open(tmp_path / "new")
    assert checkpoint.tables["second"].ids.tolist() == NEW and embzarr.verify(tmp_path / "new").ok
    assert checkpoint.dense["counts"].follows == "item.weight"


def test_what_may_follow_is_refused_until_it_is_named_either_way(path):
    old, new = scorer(4), scorer(4)
    save(
        path, *old[:2], state=old[2], rank_state={"other": nn.Linear(1, 4)}, ids={"item": OLD, "second": OLD}
    )
    before, moved = by_row(*new), {"item": OLD[::-1]}
    for named, other, message in [
        ({}, {}, r"'bias', 'counts', 'second.weight', 'output.weight', 'output.bias' may follow"),
        (FOLLOWERS, {"other": nn.Linear(1, 4)}, "'other.weight' may follow"),
    ]:
        with pytest.raises(MismatchError, match=message):
            load(path, *new[:2], state=new[2], rank_state=other, ids=moved | named)
    torch.testing.assert_close(by_row(*new), before, rtol=0, atol=0)
    load(path, *new[:2], state=new[2], ids=moved | {"bias": "item", "*": None})
    for key, values in by_row(*new).items():
        is_moved = key.split()[-1] in ("item.weight", "bias")
        assert torch.equal(values, by_row(*old)[key].flip(0) if is_moved else by_row(*old)[key]), key


def test_ids_that_only_fill_spare_rows_move_nothing_and_ask_nothing(path):
    save(path, old := Scorer(6), ids={"item": OLD})
    load(path, new := Scorer(6), ids={"item": [*OLD, "eve"]})
    assert torch.equal(new.bias, old.bias) and torch.equal(new.item.weight[:4], old.item.weight[:4])


def test_all_that_has_a_tables_rows_grows_with_it(path):
    old, new = scorer(4), scorer(7)
    save(path, *old[:2], state=old[2])
    saved, expected = by_row(*old), by_row(*new)
    for key, values in expected.items():
        values *= not key.startswith("moment")
        values[:4] = saved[key]
    load(path, *new[:2], state=new[2], grow=True)
    torch.testing.assert_close(by_row(*new), expected, rtol=0, atol=0)
    new[0].bias = nn.Parameter(torch.zeros(8))
    with pytest.raises(MismatchError, match=r"'bias'.*\(8,\) and the checkpoint \(4,\)"):
        load(path, new[0], grow=True)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ({"item": OLD, "bais": "item"}, "no table, parameter or buffer 'bais'.*'bias'"),
        ({"item": OLD, "bias": "itme"}, "no table 'itme'"),
        ({"item": OLD, "bias": NEW[:4]}, "no table 'bias'"),
        ({"item": "second", "second": "item"}, "follow itself"),
        ({"item": OLD, "short": "item"}, r"'short'.*cannot follow the 4 rows"),
    ],
)
def test_followers_that_make_no_sense_are_refused(path, ids, message):
    (model := Scorer(4)).register_buffer("short", torch.zeros(3))
    with pytest.raises(UsageError, match=message):
        save(path, model, ids=ids)


def test_relabelling_one_of_two_tables_with_the_same_ids_asks_about_the_other(tmp_path):
    save(tmp_path / "0", model := Scorer(5), ids={"item": OLD, "second": OLD})
    save(tmp_path / "1", model, ids={"item": [*OLD, "eve"], "second": [*OLD, "eve"]})
    with pytest.raises(UsageError, match=r"'second.weight'.*same ids as 'item.weight'"):
        save(tmp_path / "2", model, ids={"item": NEW})
