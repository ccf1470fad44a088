import contextlib
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embzarr import UsageError
from embzarr.tools.selection.id_file import read_id_file
from embzarr.tools.selection.id_list import IdList
from embzarr.tools.selection.id_text import IdRange


@pytest.fixture
def read(tmp_path):
    def run(content, limit=2**63):
        (tmp_path / "ids").write_bytes(content if isinstance(content, bytes) else content.encode())
        ids = IdList(limit)
        read_id_file(str(tmp_path / "ids"), ids)
        run.notes = ids.notes
        return [x for part in ids.parts() for x in ([part] if isinstance(part, IdRange) else part.tolist())]

    return run


def saved(values, save=np.save):
    file = io.BytesIO()
    save(file, values)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "5\n17\n1234",
        "5,17,1234\n",
        "ids\n5; 17; 1234;\n",
        "Top users\n5, 17, 1234\n",
        "5 17  1234",
        "5\t17\t1234",
        '[5, 17.0, "1234"]',
        "[[5], [17], [1234]]",
        '[{"id": 5}, {"id": 17}, {"id": 1234}]',
        '{"ids": [5, 17, 1234], "rows": []}',
        "[   5   17\n 1234]",
        "[5, 17, 1234,]",
        "Top users\n// 2 notes\n[5, 17, 1234]",
        "```json\n[5, 17, 1234]\n```\n",
        "```csv\n5,17,1234\n```\n",
        "[Top users]\n5\n17\n1234",
        "Users, by clicks\n\nuser id\n-------\n   5\n  17\n1234\n",
        "sep=;\nid;;\n5;;\n;;\n17;;\n1234;;\n",
        ",id\n,5\n,17\n,1234\n",
        "\ufeffid\r\n5\r\n\r\n17\r\n1234\r\n\x1a",
        "5\r17\r1234\r",
        '"id"\n"5"\n\'17\'\n="1234"\n',
        "005\n+17\n01234\n",
        "5.0\n17.\n1234.00\n",
        "# chosen by hand\n5\n# 6\n17\n1234\xa0\n",
        "Gr\xf6\xdfe\n5\n17\n1234".encode("cp1252"),
        *("id\r\n5\r\n17\r\n1234".encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        saved([5, 17, 1234], np.savetxt),
        saved(np.array([5, 17, 1234], ">u2")),
        saved(np.array([[5.0], [17], [1234]])),
    ],
    ids=lambda content: ascii(content)[:40],
)
def test_ids_as_people_save_them(read, content):
    assert read(content) == [5, 17, 1234]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,score\n5,1\n17,2\n", "line 2: '5,1' has 2 columns"),
        ("user,item\n5,17\n", "line 2: '5,17' has 2 columns"),
        ("user item\n5 17\n", "line 2: '5 17' has 2 columns"),
        ("5\n1,234\n", "line 2: '1,234' has 2 columns"),
        ("a,b\n5,\n,17\n", "line 3: ',17' is in another column"),
        ("1,234", "line 1: '1,234' may be one id or several"),
        ("1,234, 5,678", "may be one id or several"),
        ("1 234", "may be one id or several"),
        ('5\n"1,234"', "line 2: '1,234' is ambiguous"),
        ("1.000\n2.000", "line 1: '1.000' is ambiguous"),
        ("5,0;17,0", "line 1: '5,0' is not an id"),
        ("id\n1.2E+07\n", r"line 2: 1.2E\+07 may have lost digits"),
        ("[1, 1.2e7]", "item 2: 1.2e7 may have lost digits"),
        ("9007199254740992.0", "may have been rounded"),
        ("5\n5.5", "line 2: 5.5 is not a whole number"),
        ("1O5\n17", "line 1: '1O5' is not an id"),
        ("NaN\n17", "line 1: 'NaN' is not an id"),
        ("#N/A\n17", "line 1: '#N/A' is not an id"),
        ("5\n#N/A", "line 2: '#N/A' is not an id"),
        ("5\nTotal\n", "line 2: 'Total' is not an id"),
        ("10-20", "written 10:21"),
        ("20:10", "is empty"),
        (str(2**63), "does not fit"),
        ("u5\nu17\n", "line 2: 'u17' is not an id, and no ids follow"),
        ("[null, 5]", "item 1: 'null' is not an id"),
        ("[NaN, 5]\n", "item 1: 'NaN' is not an id"),
        ("// one\nids\n{5", "line 3: not valid JSON"),
        ("", "holds no ids"),
        ("[]", "holds no ids"),
        ("[5, true]", "item 2: 'true' is not an id"),
        ("[5, null]", "item 2: 'null' is not an id"),
        ("[5, 17", "line 1: not valid JSON"),
        ("[0 1 2 ... 8 9]", r"'\.\.\.' is not an id"),
        ("[[5, 1], [17, 2]]", "item 1: there are 2 columns"),
        ('[{"user": 5}, {"item": 6}]', "item 2: it has other fields"),
        ('{"a": [1], "b": [2]}', "2 columns or fields"),
        ('{"ids": [1], "ids": [2]}', "same key twice"),
        ("[" * 100_000, "nested too deeply"),
        ("5\n17".encode("utf-16")[:-1], "not valid utf-16"),
        (saved(np.ones((2, 2), int)), r"shape \(2, 2\)"),
        (saved(np.array([1, 2**24], np.float32)), "item 2: .* may have been rounded"),
        (saved(np.array([np.nan])), "is not whole"),
        (saved(np.array([2**63], np.uint64)), "does not fit"),
        (saved(np.array([True])), "holds bool"),
        (saved(np.array([1], object)), "cannot read it as .npy"),
        (saved(np.arange(9))[:-4], "cannot read it as .npy"),
        (saved([1]) + saved([2]), "more follows"),
        (saved([1], np.savez), "ZIP archive"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_ambiguous_files_are_refused_with_the_cause(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_a_list_is_a_list_where_the_table_has_no_such_single_id(read):
    assert read("100,200,300", limit=1000) == [100, 200, 300]
    with pytest.raises(UsageError, match="one id or several"):
        read("1,000", limit=1000)


def test_ranges_keep_their_place(read):
    assert read("3\n10:20\n:4\n7") == [3, IdRange(10, 20), IdRange(None, 4), 7]


def test_a_skipped_line_with_digits_is_pointed_out(read):
    assert read("O5\nid\n17") == [17]
    assert len(read.notes) == 1 and "line 1 was skipped as a heading: 'O5'" in read.notes[0]


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1),
    st.sampled_from(["\n", "\r\n", "\n\n", ";", ", ", "\t", ",\n"]),
    st.sampled_from(["{}", '"{}"', " {} ", "{:05}"]),
    st.sampled_from(["", "id\n", "Report 7\n\nid\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_ids_come_back(read, ids, separator, spelling, heading, encoding):
    assert read((heading + separator.join(map(spelling.format, ids))).encode(encoding)) == ids


@settings(max_examples=300)
@given(st.text("0123456789,;:.eE+-\"' \n\t[]{}#a\0\xb2") | st.binary())
def test_anything_else_gives_ids_or_a_usage_error(read, content):
    with contextlib.suppress(UsageError):
        assert read(content)
