"""One clean file of integer or string ids, saved in all the ways that people save it."""

import csv
import io
import itertools
import json

import numpy as np
import pytest

import embzarr

IDS = {
    "integers": [5, 17, -3, 2**60, 1234],
    "strings": ["Boise, ID", "007", 'a "b"', "# 1", "é;x", "5.0", "two words"],
}


@pytest.fixture(params=IDS)
def ids(request):
    return IDS[request.param]


@pytest.fixture
def read(ids, path, tmp_path):
    """The ids whose rows an export has, in a table that holds them in another order."""
    embzarr.write(path, {"user": np.arange(len(ids), dtype="f4")[::-1, None]}, ids={"user": ids[::-1]})

    def run(content):
        (file := tmp_path / "ids").write_bytes(content if isinstance(content, bytes) else content.encode())
        run.notes = embzarr.export(path, "user", tmp_path / "a.npy", ids_file=file, id_kind="raw").notes
        return [ids[int(value)] for (value,) in np.load(tmp_path / "a.npy")]

    return run


def as_csv(records, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(records)
    return text.getvalue()


def layouts(ids):
    yield "\n".join(map(str, ids))
    yield (
        "".join(f"  {each} \n\n" for each in ids)
        .replace("  Boise, ID ", '"Boise, ID"')
        .replace("  é;x ", "é;x")
    )
    yield "# chosen by hand\n\nID\n" + as_csv([[each] for each in ids]) + "\n"
    yield json.dumps(ids, indent=1, ensure_ascii=False)
    quoted = {"quoting": csv.QUOTE_ALL}
    for delimiter in ",;\t":
        yield as_csv([["user_id"], *([each] for each in ids)], delimiter=delimiter, **quoted)
        yield as_csv([["id", ""], *([each, ""] for each in ids), ["", ""]], delimiter=delimiter, **quoted)
        yield as_csv([["", "id"], *enumerate(ids)], delimiter=delimiter)
        yield as_csv([["id", 0, 1], *([each, 0.5, 1] for each in ids), []], delimiter=delimiter)
        remarks = [["# 1", each, 7, 'a,b;"c"\nd'] for each in ids]
        yield as_csv([["rank", "userId", "item_id", "remark"], *remarks], delimiter=delimiter)


def test_every_way_of_saving_gives_the_same_ids(read, ids):
    ways = [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16"), ("\r", "utf-16-be")]
    for text, (line_end, encoding) in itertools.product(layouts(ids), ways):
        assert read(text.replace("\n", line_end).encode(encoding)) == ids, (text, line_end, encoding)


@pytest.mark.parametrize(
    "header", ["id,score", "customer_id,score", "movieId,title", "User ID,id", "userid,item_id"]
)
def test_the_column_that_is_plainly_the_id_is_read_and_pointed_out(read, ids, header):
    assert read(f"{header}\n" + as_csv(zip(ids, ids[::-1], strict=True))) == ids
    assert [f"column {header.split(',')[0]!r}" in note.text for note in read.notes] == [True]


@pytest.mark.parametrize(
    "header",
    ["a,b", "id,item_id", "user,item_id", "uid,item_id", "row,id", "row,b", "paid,b", "user_id,userId"],
)
def test_any_other_header_of_several_columns_is_refused(read, ids, header):
    with pytest.raises(embzarr.UsageError, match="line 1: .* has 2 columns.* name it 'user_id'"):
        read(f"{header}\n" + as_csv(zip(ids, ids, strict=True)))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("1,234,0.5", "it has 3 columns, and the header has 2"),
        ("# a remark", "it has 1 columns, and the header has 2"),
        (",0.5", "its 'id' is empty"),
        ("Total,0.5", "'Total' is not"),
        ('"1"7,0.5', "',' expected"),
    ],
)
def test_no_record_is_dropped(read, ids, record, message):
    with pytest.raises(embzarr.UsageError, match=f"ids: line 3: {message}"):
        read(f"id,score\n{ids[1]},1\n{record}\n{ids[1]},1\n")


@pytest.mark.parametrize("ids", [["id", "the"]])
def test_a_header_that_may_be_a_record_is_refused(read):
    with pytest.raises(embzarr.UsageError, match="line 1: 'id,5' could mean two things"):
        read("id,5\nthe,7\n")


@pytest.mark.parametrize("ids", [IDS["integers"], [*IDS["strings"], "=1+1", "'x", " y"]])
def test_the_csv_of_rows_is_a_file_of_ids(cli, read, ids, path):
    assert read(cli("rows", path, "user", "--id-kind", "raw", "--format", "csv", "--", *ids).out) == ids
