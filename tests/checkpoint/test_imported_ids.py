"""The ids that an import takes from a file are those that the file has."""

import numpy as np
import pytest

import embzarr


def imported_ids(folder, text, rows):
    np.save(folder / "t.npy", np.zeros((rows, 2), np.float32))
    (folder / "ids").write_text(text, encoding="utf-8")
    embzarr.import_checkpoint(folder / "t.npy", folder / "c", ids_file=folder / "ids")
    [table] = embzarr.open(folder / "c").tables.values()
    return table.ids[:].tolist()


@pytest.mark.parametrize(
    "tokens",
    [
        ["the", "Inc.,", "of", ";-)", "and"],
        ["the", "1990,", "1990", "of"],
        ["[PAD]", "!", '"', "#", ",", ";", "##s", "the"],
        ["the", "\xa0", "\xa0km", "of\u3000"],
    ],
)
def test_a_vocabulary_keeps_its_punctuation(tmp_path, tokens):
    assert imported_ids(tmp_path, "\n".join(tokens) + "\n", len(tokens)) == tokens


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("a,,\n,,\nb,,\nc,,\n", ["a", "b", "c"]),
        ("id;\na;\nb;\n", ["a", "b"]),
        ("a,\nb,\nc\n", ["a", "b", "c"]),
        ('a\n"b,c"\nd \n', ["a", "b,c", "d"]),
        ("n,id\n1, a\n2, b\n", ["a", "b"]),
        ("1\n2\n3,\n", [1, 2, 3]),
        ('[1, "9007199254740993"]', [1, 2**53 + 1]),
    ],
)
def test_the_syntax_of_csv_and_json_is_no_part_of_an_id(tmp_path, text, ids):
    assert imported_ids(tmp_path, text, len(ids)) == ids


@pytest.mark.parametrize(("text", "rows"), [('[1, "007", 3]', 3), ('[1, "2:5", 3]', 1)])
def test_a_string_among_integers_is_neither_respelled_nor_dropped(tmp_path, text, rows):
    with pytest.raises(embzarr.UsageError, match="item 2: .* is not written as an integer"):
        imported_ids(tmp_path, text, rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n#N/A\n3\n", "line 2: '#N/A' would turn integer ids into strings"),
        ('999\n"1,234"\n5\n', "line 2: .* would turn integer ids into strings"),
        ("id\nuser_id\nage\n", "line 1: 'id' looks like a header"),
        ("user_id\n1\n2\n", "line 1: 'user_id' looks like a header"),
        ('id,0\n"a",1\n"\'=b",2\n"c",3\n', "line 3: .* starts with an apostrophe"),
    ],
)
def test_what_a_spreadsheet_may_have_done_is_refused(tmp_path, text, message):
    with pytest.raises(embzarr.UsageError, match=message):
        imported_ids(tmp_path, text, 3)


@pytest.mark.parametrize(
    "tokens", [["user_id", "item_id", "age"], ["''", "'s", "1,234"], ["<pad>", "1", "#N/A"]]
)
def test_tokens_that_only_look_like_that_are_kept(tmp_path, tokens):
    assert imported_ids(tmp_path, "\n".join(tokens) + "\n", 3) == tokens


def test_the_csv_of_rows_does_not_come_back_with_other_ids(tmp_path, cli):
    embzarr.write(tmp_path / "a", {"t": np.full((2, 3), 0.5, np.float32)}, ids={"t": ["x", "=y"]})
    (tmp_path / "rows.csv").write_text(
        cli("rows", tmp_path / "a", "t", "x", "=y", "--id-kind", "raw", "--format", "csv").out
    )
    with pytest.raises(embzarr.InvalidCheckpointError, match="line 3 starts with an apostrophe"):
        embzarr.import_checkpoint(tmp_path / "rows.csv", tmp_path / "b")
