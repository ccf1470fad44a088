"""The commands on tables that have ids."""

import csv
import io
import json
import sys

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy

import embzarr
from tests.support.tables import SLOT_VALUES, write_slots

NAMES = ["007", "7", "=1+1", "-3", 'a,"b"', "[PAD]", "é", "# 1", " x", "'quoted", "1:3"]
VALUES = np.arange(1, 23, dtype=np.float32).reshape(11, 2)


@pytest.fixture
def saved(path):
    embzarr.write(path, {"t": VALUES, "n": VALUES[:3]}, ids={"t": NAMES, "n": [2, 2**60, 0]})
    return path


@pytest.fixture
def rows(cli, saved):
    def run(table, *arguments, kind="raw"):
        status, out, err = cli("rows", saved, table, "--id-kind", kind, "--format", "json", *arguments)
        return json.loads(out) if status == 0 else err

    return run


def test_what_an_id_means_is_never_guessed(cli, rows, saved, tmp_path):
    for command in (
        ["rows", saved, "n", 0],
        ["export", saved, "t", tmp_path / "a.parquet"],
        ["nearest", saved, "t", 7],
    ):
        status, out, err = cli(*command)
        assert (status, out) == (2, "") and "--id-kind raw" in err and "--id-kind row" in err
    assert rows("t", 7, "007", "1:3") == {"ids": ["7", "007", "1:3"], "rows": VALUES[[1, 0, 10]].tolist()}
    assert rows("t", 7, kind="row")["rows"] == VALUES[[7]].tolist()
    assert rows("n", 0, 2**60) == {"ids": [0, str(2**60)], "rows": VALUES[[2, 1]].tolist()}
    assert "no row for the raw id '07'" in rows("t", "07")


def test_csv_keeps_ids_as_text_and_they_can_be_read_back(cli, rows, saved, tmp_path):
    out = cli("rows", saved, "t", "--id-kind", "raw", "--format", "csv", "--", *NAMES).out
    column = [line[0] for line in csv.reader(io.StringIO(out))]
    assert column == ["id", *NAMES[:2], "'=1+1", "'-3", *NAMES[4:9], "''quoted", "1:3"]
    (tmp_path / "ids").write_text("\n".join(line.rsplit(",", 2)[0] for line in out.splitlines()))
    assert rows("t", "--ids-file", tmp_path / "ids")["ids"] == NAMES


def as_npy(ids):
    np.save(file := io.BytesIO(), ids)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "[PAD]\n007\n# 1\né",
        '\ufeffmovie_id\r\n[PAD]\r\n\r\n"007"\r\n# a remark\r\n# 1\r\n é \r\n',
        "id,,\n[PAD],,\n007,,\n,,\n# 1,,\né,,".encode("utf-16"),
        '["[PAD]", "007", "# 1", "é"]',
        '{"ids": ["[PAD]", "007", "# 1", "\\u00e9"], "rows": []}',
        as_npy(["[PAD]", "007", "# 1", "é"]),
    ],
    ids=lambda content: ascii(content)[:20],
)
def test_string_ids_as_people_save_them(rows, tmp_path, content):
    (tmp_path / "ids").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert rows("t", "--ids-file", tmp_path / "ids")["ids"] == ["[PAD]", "007", "# 1", "é"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ada\n7", "line 1: 'ada' is not among"),
        ("Death Row\n7", "line 1: 'Death Row' is not among the table's ids; if it is a header, make it 'id'"),
        ("Fake ID\n7", "line 1: 'Fake ID' is not among"),
        ("row\n7", "line 1: 'row' is not among"),
        ("7\n,\n007", "line 2: ',' is not among"),
        ('7\n""\n007', "line 2: '\"\"' is not among"),
        ("7\nid", "line 2: 'id' is not among"),
        ("a,score\n7,1", "line 1: 'a,score' is not an id, and has 2 columns"),
        ('["7", 7]', "item 2: the table's ids are strings"),
        ('["7"', "not valid JSON"),
        ("id\n", "holds no ids"),
    ],
)
def test_no_line_of_string_ids_is_dropped(rows, tmp_path, content, message):
    (tmp_path / "ids").write_text(content)
    assert message in rows("t", "--ids-file", tmp_path / "ids")


@pytest.mark.parametrize(
    ("top", "note"),
    [("ID", ""), ("t id", ""), ("tId", ""), ("movie_id", "heading: 'movie_id'"), ("# 2", "comment: '# 2'")],
)
def test_a_skipped_line_that_could_have_been_an_id_is_pointed_out(cli, saved, tmp_path, top, note):
    (tmp_path / "ids").write_text(f"{top}\n7\n")
    status, out, err = cli("rows", saved, "t", "--id-kind", "raw", "--json", "--ids-file", tmp_path / "ids")
    assert (status, json.loads(out)["ids"], bool(err)) == (0, ["7"], bool(note)) and note in err


@pytest.mark.parametrize("content", ["id\na", " a", "t_id\na", "\na", " \na"])
def test_a_line_with_two_meanings_is_refused(path, tmp_path, content):
    embzarr.write(path, {"t": VALUES[:6]}, ids={"t": ["id", "a", " a", "t_id", "", " "]})
    (tmp_path / "ids").write_text(content)
    with pytest.raises(embzarr.UsageError, match="line 1: .* could mean two things"):
        embzarr.export(path, "t", tmp_path / "a.npy", ids_file=tmp_path / "ids", id_kind="raw")


@pytest.mark.parametrize(("ids", "places"), [(None, range(11)), (["é", "7", "é"], [6, 1, 6]), ([], [])])
def test_exports_have_the_ids(saved, tmp_path, monkeypatch, ids, places):
    monkeypatch.setattr("embzarr.checkpoint.batches.MOST_STRINGS", 2)
    names, values = [NAMES[place] for place in places], VALUES[list(places)].tolist()
    assert embzarr.export(saved, "t", tmp_path / "a.parquet", ids, id_kind="raw").shape == (len(names), 2)
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pydict() == {"id": names, "weight": values}
    embzarr.export(saved, "t", tmp_path / "a.safetensors", ids, id_kind="raw")
    found = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    assert [
        part.tobytes().decode() for part in np.split(found["id_bytes"], found["id_offsets"])[1:-1]
    ] == names
    assert found["weight"].tolist() == values


def test_python_gives_ids_as_values(saved, tmp_path):
    for ids, kind, places in (
        (np.array([0, 2]), "raw", [2, 0]),
        (slice(1, None), "row", [1, 2]),
        (1, "row", [1]),
    ):
        embzarr.export(saved, "n", tmp_path / "a.npy", ids, id_kind=kind)
        assert np.load(tmp_path / "a.npy").tolist() == VALUES[places].tolist()
    with pytest.raises(embzarr.UsageError, match="must be strings"):
        embzarr.export(saved, "t", tmp_path / "a.npy", [7], id_kind="raw")


WORDS = ["-", "--", "1:5", "a,b", "@f", " 7 ", "", ",", "--json", "ids.txt", "7"]


@pytest.fixture
def words(path, tmp_path, monkeypatch):
    """Beside them lies all that a word could be mistaken for."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"7\n")))
    for name in "f", "ids.txt":
        (tmp_path / name).write_text("7\n")
    embzarr.write(path, {"t": VALUES, "n": VALUES}, ids={"t": WORDS})
    return path


def test_python_values_are_never_read_as_words_of_a_command(words, tmp_path):
    table = embzarr.open(words).tables["t"]
    for row, word in enumerate(WORDS):
        for ids in word, [word]:
            embzarr.export(words, "t", "a.npy", ids, id_kind="raw")
            assert np.load("a.npy").tolist() == VALUES[[row]].tolist()
            with pytest.raises(embzarr.UsageError, match="ids must be integers"):
                embzarr.export(words, "n", "a.npy", ids)
        assert table.rows_of(word) == row
        assert table.nearest(ids=word).rows.tolist() == table.nearest(rows=row).rows.tolist()
    with pytest.raises(embzarr.UsageError, match="slice of ids must be of integers"):
        embzarr.export(words, "n", "a.npy", slice("1", "5"))
    with pytest.raises(embzarr.UsageError, match="cannot read ids from -"):
        embzarr.export(words, "n", "a.npy", ids_file="-")
    (tmp_path / "-").write_text("3\n")
    embzarr.export(words, "n", "a.npy", ids_file="-")
    assert np.load("a.npy").tolist() == VALUES[[3]].tolist() and sys.stdin.read() == "7\n"


def test_each_argument_is_one_string_id(cli, words, tmp_path):
    for ids in WORDS, ["--"]:
        for start in [words, "t", "--id-kind", "raw", "--json"], ["--id-kind", "raw", "--json", words, "t"]:
            assert json.loads(cli("rows", *start, "--", *ids).out)["ids"] == ids
    out = cli("rows", words, "t", "--id-kind", "raw", "--format", "csv", "--", *WORDS).out
    (tmp_path / "column").write_text("\n".join(line.rsplit(",", 2)[0] for line in out.splitlines()))
    for file, ids in ("column", WORDS), ("-", ["7"]):
        assert (
            json.loads(cli("rows", words, "t", "--id-kind", "raw", "--json", "--ids-file", file).out)["ids"]
            == ids
        )


def test_copies_keep_the_ids(saved, tmp_path):
    assert embzarr.archive(saved, tmp_path / "a", weights_only=True, compression="none").ok
    assert len(embzarr.quantize(saved, tmp_path / "q", bits=8).tables) == 2
    for copy in tmp_path / "a", tmp_path / "q":
        table = embzarr.open(copy).tables["t"]
        assert list(table.ids) == NAMES and table.rows_of("é") == 6 and embzarr.verify(copy).ok


def test_nearest(cli, saved):
    status, out, _ = cli("nearest", saved, "t", "é", "-k", 2, "--metric", "euclidean")
    assert status == 0 and " ".join(out.split()) == "query id row euclidean é [PAD] 5 2.82843 é # 1 7 2.82843"
    found = json.loads(cli("nearest", saved, "n", 0, 2, "--id-kind", "raw", "--metric", "dot", "--json").out)
    assert found["queries"][0] == {"query": 0, "ids": [str(2**60), 2], "rows": [1, 0], "scores": [39, 17]}
    assert found["queries"][1]["rows"] == [2, 1]


def test_diff_pairs_rows_by_id_under_a_new_vocabulary(cli, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("embzarr.rows.comparison.IDS_PER_PASS", 3)
    values = np.vstack([VALUES[:0:-1], VALUES[:2]])
    values[4] += [3, 4]
    values[9, 0] += 1
    embzarr.write(tmp_path / "b", {"t": values}, ids={"t": [*NAMES[:0:-1], "new", "newer"]})
    report = embzarr.diff(saved, tmp_path / "b", table="t")
    assert report.tables["t"].moved_most == [(6, "é", 5), (1, "7", 1)]
    assert [(each.message, each.rows.ids.tolist()) for each in report.differences[1:]] == [
        ("1 raw ids are only in A", ["007"]),
        ("2 raw ids are only in B", ["new", "newer"]),
        ("weight differs in 2 raw ids", ["7", "é"]),
    ]
    assert "moved most: 'é' by 5, '7' by 1" in cli("diff", saved, tmp_path / "b").out


def test_diff_sees_ids_that_are_lost_or_swapped(saved, tmp_path):
    embzarr.write(tmp_path / "bare", {"n": VALUES[:3]})
    assert "the type of the ids is int64 in A and absent" in str(embzarr.diff(saved, tmp_path / "bare"))
    embzarr.write(tmp_path / "swapped", {"n": VALUES[:3]}, ids={"n": [0, 2**60, 2]})
    assert embzarr.diff(saved, tmp_path / "swapped", table="n").tables["n"].ids.tolist() == [2, 0]


def test_diff_names_the_raw_ids_of_slots(cli, tmp_path):
    write_slots(tmp_path / "a")
    write_slots(tmp_path / "b", weight=SLOT_VALUES + np.isin(np.arange(8), [0, 3])[:, None].astype("f4"))
    assert "2 of 8 rows (id -7, empty row 3)" in cli("diff", tmp_path / "a", tmp_path / "b").out
    write_slots(tmp_path / "small", [-7, 0], [1, 0], (0, 2), SLOT_VALUES[[6, 0]])
    report = embzarr.diff(tmp_path / "a", tmp_path / "small")
    assert report.tables["t"].count == 0 and "3 raw ids are only in A" in str(report)


def test_stats_names_ids_and_leaves_empty_slots_out(cli, tmp_path):
    embzarr.write(tmp_path / "a", {"t": np.where(VALUES == 3, np.nan, VALUES)}, ids={"t": NAMES})
    out = cli("stats", tmp_path / "a").out
    assert "in 1 row: 1 (id '7')" in out and "in row 10 (id '1:3')" in out
    used = np.isin(np.arange(8), [0, 1, 2, 4, 6])[:, None] * np.float32([3, 4])
    state = embzarr.OptimizerState("adagrad", {"sum": used * (np.arange(8) > 0)[:, None]})
    (table,) = embzarr.stats(write_slots(tmp_path / "b", weight=used, optimizer=state)).tables
    assert (table.occupied, table.norms.min, table.norms.rows, table.untouched_rows.first) == (5, 5, 5, [0])
    out = cli("stats", tmp_path / "b").out
    assert "5 of 8 slots hold an id (62.5%)" in out and "1 (20.0%)" in out
