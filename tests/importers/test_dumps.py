"""Dumps of hash tables. DynamicEmb's are written here as its source writes them; TFRA's is a real one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import embzarr
from embzarr import InvalidCheckpointError, UnsupportedError, UsageError
from tests.support.tables import MAP_ROWS, RAW_IDS, SLOT_VALUES, write_slots

TFRA = Path(__file__).parents[3] / "shared/checkpoints/tfra_adam"
needs_tfra = pytest.mark.skipif(not TFRA.exists(), reason="the real dump is in ../shared")
DIM, KEYS = 4, np.random.default_rng(0).integers(0, 2**62, 50)
ARGUMENTS = {
    "sgd": (0, {}),
    "adam": (2 * DIM, {"iters": 9, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.01}),
    "exact_adagrad": (DIM, {"eps": 1e-8, "initial_accumulator_value": 0.1}),
    "exact_row_wise_adagrad": (1, {"eps": 1e-8, "initial_accumulator_value": 0.1}),
}


def rows(keys, width, salt=0):
    return (keys[:, None] % 1009 + np.arange(width) / 16 + salt).astype(np.float32)


def dump(folder, ranks=3, opt_type="adam", scores=1, counters=False, name="user", keys=KEYS, **more):
    (folder := folder / "model.sparse").mkdir(parents=True, exist_ok=True)
    width, arguments = ARGUMENTS[opt_type]
    arguments = {"opt_type": opt_type, "lr": 0.1, **arguments, "evict_strategy": "EvictStrategy.KLfu"}
    (folder / f"{name}_opt_args.json").write_text(json.dumps(arguments | {"dist_type": "roundrobin", **more}))
    for rank in range(ranks):
        own = keys[keys % ranks == rank]
        items = {
            "emb_keys": own,
            "emb_values": rows(own, DIM),
            "emb_scores": own[:, None] % 7 + np.arange(scores),
        }
        items |= {"emb_opt_values": rows(own, width, 5000)} if width else {}
        items |= {"counter_keys": own[:2] + ranks, "counter_frequencies": own[:2] % 5} if counters else {}
        for item, values in items.items():
            values.tofile(folder / f"{name}_{item}.rank_{rank}.world_size_{ranks}")
    return folder


def by_key(folder):
    """Every file's rows in the order of their keys, so that dumps of one world size can be compared."""
    found = {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}
    for file in folder.glob("*.rank_*"):
        group = "counter" if "_counter_" in file.name else "emb"
        table, rank = file.name.rpartition(f"_{group}_")[0], file.name.partition(".")[2]
        keys = np.fromfile(folder / f"{table}_{group}_keys.{rank}", np.int64)
        found[file.name] = np.fromfile(file, np.uint8).reshape(len(keys) or 1, -1)[np.argsort(keys)].tobytes()
    return found


@pytest.mark.parametrize("opt_type", ARGUMENTS)
def test_a_dump_becomes_a_table_and_then_a_dump_for_other_ranks(tmp_path, cli, opt_type):
    options = {
        "opt_type": opt_type,
        "scores": 2 if opt_type == "sgd" else 1,
        "counters": False,
        "step_score": 12,
    }
    dump(tmp_path / "three", **options)
    assert (
        cli("import", tmp_path / "three", tmp_path / "new").status == 0
        and embzarr.verify(tmp_path / "new").ok
    )
    table = embzarr.open(tmp_path / "new").tables["user"]
    at, state = table.rows_of(KEYS), table.optimizer.state
    assert np.array_equal(table[at], rows(KEYS, DIM)) and table.optimizer.hyperparameters["lr"] == 0.1
    assert np.array_equal(table.columns["score_0" if opt_type == "sgd" else "score"][at], KEYS % 7)
    assert list(state) == {"sgd": [], "adam": ["exp_avg", "exp_avg_sq"]}.get(opt_type, ["sum"])
    joined = np.hstack([np.empty((50, 0)), *(slot[at] for slot in state.values())])
    assert np.array_equal(joined, rows(KEYS, ARGUMENTS[opt_type][0], 5000))
    assert table.optimizer.step == (9 if opt_type == "adam" else None)
    for ranks in (1, 8, 64):
        assert (
            cli(
                "convert", tmp_path / "new", tmp_path / f"{ranks}", "--to", "dynamicemb", "--ranks", ranks
            ).status
            == 0
        )
        assert by_key(tmp_path / f"{ranks}/model.sparse") == by_key(
            dump(tmp_path / f"own-{ranks}", ranks, **options)
        )


def test_admission_counters_and_several_tables_come_through(tmp_path):
    source = dump(tmp_path / "dump", counters=True)
    dump(tmp_path / "dump", name="item_emb", opt_type="sgd")
    (tmp_path / "dump/notes.txt").write_text("mine")
    report = embzarr.import_checkpoint(tmp_path / "dump", tmp_path / "new")
    assert sorted(embzarr.open(tmp_path / "new").tables) == ["item_emb", "user", "user_counter"]
    assert "notes.txt" in [note.key for note in report.notes]
    embzarr.convert(tmp_path / "new", tmp_path / "back", to="dynamicemb", ranks=3)
    assert by_key(tmp_path / "back/model.sparse") == by_key(source)
    embzarr.import_checkpoint(source, tmp_path / "one", tables=["user"], name="u", weights_only=True)
    assert list(tables := embzarr.open(tmp_path / "one").tables) == ["u"] and not tables["u"].optimizer


def test_a_dump_with_any_file_missing_or_cut_is_refused_by_name(tmp_path):
    folder = dump(tmp_path / "dump", counters=True)
    for file in sorted(folder.iterdir()):
        data = file.read_bytes()
        for cut in (3, 8, len(data), None):
            file.write_bytes(data[:-cut]) if cut else file.unlink()
            with pytest.raises(InvalidCheckpointError) as refusal:
                embzarr.import_checkpoint(tmp_path / "dump", tmp_path / "new")
            assert file.name in str(refusal.value) and not (tmp_path / "new").exists()
        file.write_bytes(data)


def test_dumps_that_cannot_be_one_table_are_refused(tmp_path):
    dump(tmp_path / "mixed", ranks=2)
    dump(tmp_path / "mixed", ranks=3)
    dump(tmp_path / "twice", keys=np.array([4, 5, 4]))
    dump(tmp_path / "local", dist_type="continuous")
    for name, words in {"mixed": "does not belong", "twice": "4 is repeated", "local": "continuous"}.items():
        with pytest.raises((InvalidCheckpointError, UnsupportedError), match=words):
            embzarr.import_checkpoint(tmp_path / name, tmp_path / "new")


def test_hashed_routing_is_kept(tmp_path):
    def murmur3(key):
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            key = (key ^ key >> 33) * factor % 2**64
        return key ^ key >> 33

    embzarr.import_checkpoint(dump(tmp_path / "dump", dist_type="hash_roundrobin"), tmp_path / "new")
    embzarr.convert(tmp_path / "new", tmp_path / "back", to="dynamicemb", ranks=5)
    for rank in range(5):
        keys = np.fromfile(tmp_path / f"back/user_emb_keys.rank_{rank}.world_size_5", np.int64).tolist()
        assert sorted(keys) == sorted(key for key in KEYS.tolist() if murmur3(key) % 5 == rank)


def test_an_id_map_becomes_a_dump(tmp_path):
    embzarr.convert(write_slots(tmp_path / "slots"), tmp_path / "dump", to="dynamicemb", ranks=2)
    embzarr.import_checkpoint(tmp_path / "dump", tmp_path / "new")
    table, used = embzarr.open(tmp_path / "new").tables["t"], RAW_IDS != 2**63 - 1
    assert len(table) == 5 and np.array_equal(
        table[table.rows_of(RAW_IDS[used])], SLOT_VALUES[MAP_ROWS[used]]
    )


@pytest.mark.parametrize(
    ("ids", "ranks", "words"),
    [
        (["a", "b"], 2, "no table with integer ids"),
        ([5, -2], 2, "reserves"),
        ([1, 2], None, "ranks="),
        ([1, 2], 0, "from 1"),
    ],
)
def test_what_cannot_be_a_dump_is_refused(tmp_path, path, ids, ranks, words):
    embzarr.write(path, {"t": np.ones((2, 2), np.float32)}, ids={"t": ids})
    with pytest.raises((UsageError, UnsupportedError), match=words):
        embzarr.convert(path, tmp_path / "dump", to="dynamicemb", ranks=ranks)
    assert not (tmp_path / "dump").exists()


def tfra_rows(folder, name):
    pairs = [
        (np.fromfile(file, np.int64), np.fromfile(str(file)[:-4] + "values", np.float32))
        for file in folder.rglob(f"{name}_mht*-keys")
    ]
    return {
        key: row.tolist()
        for keys, values in pairs
        for key, row in zip(keys.tolist(), values.reshape(len(keys), -1), strict=True)
    }


@needs_tfra
def test_a_real_tfra_dump_has_its_slots_joined_by_key(path):
    report = embzarr.import_checkpoint(TFRA, path, lr=0.01, step=5)
    table = embzarr.open(path).tables["movie"]
    assert table.shape == (472, 8) and (table.optimizer.kind, table.optimizer.step) == ("adam", 5)
    assert dict(zip(table.ids, table[:].tolist(), strict=True)) == tfra_rows(TFRA, "movie-parameter")
    for slot, name in {"exp_avg": "m", "exp_avg_sq": "v"}.items():
        expected = tfra_rows(TFRA, f"*-shadow_{name}") | {7: [0] * 8, -7: [0] * 8}
        assert dict(zip(table.ids, table.optimizer.state[slot][:].tolist(), strict=True)) == expected
    assert "2 of its keys were never trained" in str(report.notes) and "ck-1.index" in str(report.notes)


def write_tfra(folder, name, keys, salt=0, ranks=2):
    folder.mkdir(exist_ok=True)
    for rank, own in enumerate(np.array_split(keys, ranks)):
        own.tofile(folder / f"{name}_mht_1of1_rank{rank}_size{ranks}-keys")
        rows(own, DIM, salt).tofile(folder / f"{name}_mht_1of1_rank{rank}_size{ranks}-values")


def test_tfra_slots_in_any_order_and_tables_that_only_look_like_slots(tmp_path):
    write_tfra(source := tmp_path / "dump", "user", KEYS)
    write_tfra(source, "user_age", KEYS[:4])
    write_tfra(source, "user_Adagrad_accumulator", np.append(KEYS[:0:-1], 77), salt=5000)
    report = embzarr.import_checkpoint(source, tmp_path / "new")
    tables = embzarr.open(tmp_path / "new").tables
    assert sorted(tables) == ["user", "user_age"] and tables["user"].optimizer.kind == "adagrad"
    assert np.array_equal(
        tables["user"].optimizer.state["sum"][:], np.vstack([[0] * DIM, rows(KEYS[1:], DIM, 5000)])
    )
    assert "of 1 keys was left out" in str(report.notes)
    shutil.copytree(source, tmp_path / "both/a")
    shutil.copytree(source, tmp_path / "both/b")
    with pytest.raises(UsageError, match="name one"):
        embzarr.import_checkpoint(tmp_path / "both", tmp_path / "other")
    (source / "user_mht_1of1_rank1_size2-keys").unlink()
    with pytest.raises(InvalidCheckpointError, match=r"user_mht_1of1_rank1_size2-keys.*missing"):
        embzarr.import_checkpoint(source, tmp_path / "other")
