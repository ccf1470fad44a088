import contextlib
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embzarr import UsageError
from embzarr.rows.id_files import IdFileReader


@pytest.fixture
def read():
    def run(content, limit=2**63):
        file = IdFileReader("ids", "user", limit, strings=None)
        ids = file.read(content if isinstance(content, bytes) else content.encode())
        run.notes = [note.text for note in file.notes]
        return [x for part in ids for x in ([part] if isinstance(part, slice) else part.tolist())]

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
        '{"ids": [5, 17, 1234], "rows": []}',
        "# chosen by hand\n[5, 17, 1234]",
        "Users, by clicks\n\nuser id\n   5\n  17\n1234  \n",
        "Top 3 users\n5\n17\n1234",
        "Report of 2024-01-05,,\n,,\nid,,\n5,,\n17,,\n1234,,\n",
        "sep=;\nid;;\n5;;\n;;\n17;;\n1234;;\n",
        ",id\n,5\n,17\n,1234\n",
        "\ufeffid\r\n5\r\n\r\n17\r\n1234\r\n",
        "5\r17\r1234\r",
        '"id"\n"5"\n\'17\'\n"1234" \n',
        "005\n+17\n01234\n",
        "5.0\n17.\n1234.00\n",
        "# chosen by hand\n5\n# 6\n17\n1234\xa0\n",
        "Gr\xf6\xdfe\n5\n17\n1234",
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
        ("a,score\n5,1\n17,2\n", "line 1: 'a,score' has 2 columns"),
        ("5,1\n17,2\n", "line 1: '5,1' has 2 columns"),
        ("user,item\n5\n17\n", "line 1: 'user,item' has 2 columns"),
        ("user,item\n,5\n,17\n", "line 1: 'user,item' has 2 columns"),
        ("user;item\n5 17\n", "line 2: '5 17' has 2 columns"),
        ("id,\n,5\n", "line 2: ',5' is in another column"),
        ("u5\nu6\n17", "line 1: 'u5' is not an id"),
        ("u5\n17", "line 1: 'u5' is not an id"),
        ("O5\nid\n17", "line 1: 'O5' is not an id"),
        ("id\nu5\n17", "line 2: 'u5' is not an id"),
        ("ada\nbob\neve\n17", "line 2: 'bob' is not an id"),
        ("ada\nbob\n17", "line 2: 'bob' is not an id"),
        ("user 5\nuser 6\n17", "line 1: 'user 5' has 2 columns"),
        ("ids = [5, 6]\n7", "line 1: .* has 2 columns"),
        ("ids\n[5, 6]", r"line 2: '\[5' is not an id"),
        ("```\n5\n```", "line 3: '```' is not an id"),
        ('5\n"1"7', "line 2: .* is not valid CSV"),
        ("5\nGr\xf6\xdfe".encode("cp1252"), "line 2: not valid utf-8 text; save the ids as UTF-8"),
        ("user,item\n5,17\n", "line 2: '5,17' has 2 columns"),
        ("user item\n5 17\n", "line 2: '5 17' has 2 columns"),
        ("# user,count\n5,3\n", "line 2: '5,3' has 2 columns, which '# user,count' may name"),
        ("# user count\n5 3\n", "which '# user count' may name"),
        ("# made today\n## a; b; c\n\n5\t3\t1", "line 4: .* has 3 columns"),
        ("user count\n5,3\n", "which 'user count' may name"),
        ("5\n1,234\n", "line 2: '1,234' has 2 columns"),
        ("a\n5,\n,17\n", "line 3: ',17' is in another column"),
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
        (str(2**64), "does not fit"),
        ("ada\n", "line 1: 'ada' is not an id, and no ids follow"),
        ("[null, 5]", "item 1: 'null' is not an id"),
        ("[NaN, 5]\n", "item 1: 'NaN' is not an id"),
        ("# one\n\n{5", "line 3: not valid JSON"),
        ("", "holds no ids"),
        ("[]", "holds no ids"),
        ("[5, true]", "item 2: 'true' is not an id"),
        ("[5, null]", "item 2: 'null' is not an id"),
        ("[5, 17", "line 1: not valid JSON"),
        ("[0 1 2 ... 8 9]", "line 1: not valid JSON"),
        ("[[5, 1], [17, 2]]", "item 1: it has columns or fields"),
        ('[{"user": 5}, {"item": 6}]', "item 1: it has columns or fields"),
        ('{"a": [1], "b": [2]}', 'just one under "ids"'),
        ('{"ids": [1], "ids": [2]}', 'just one under "ids"'),
        ("[" * 100_000, "nested too deeply"),
        ("5\n17".encode("utf-16")[:-1], "not valid utf-16"),
        (saved(np.ones((2, 2), int)), r"shape \(2, 2\)"),
        (saved(np.array([1, 2**24], np.float32)), "item 2: .* may have been rounded"),
        (saved(np.array([np.nan])), "is not whole"),
        (saved(np.array([True])), "holds bool"),
        (saved(np.array([1], object)), "cannot read it as .npy"),
        (saved(np.arange(9))[:-4], "cannot read it as .npy"),
        (saved([1]) + saved([2]), "more follows"),
        (saved([1], np.savez), "save the ids as UTF-8 text, CSV, JSON or .npy"),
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
    assert read("3\n10:20\n:4\n7") == [3, slice(10, 20), slice(None, 4), 7]


@pytest.mark.parametrize(
    ("headings", "skipped"),
    [
        ("user_id", []),
        ("row", []),
        ("Death Row", [1]),
        ("The 5 best ids", [1]),
        ("ada", [1]),
        ("Report 7\nid", [1]),
        ("Our users\n\nname", [1, 3]),
    ],
)
def test_a_skipped_line_is_pointed_out_unless_it_names_ids(read, headings, skipped):
    assert read(f"{headings}\n17") == [17]
    lines = headings.split("\n")
    assert read.notes == [f"line {n} was skipped as a heading: {lines[n - 1]!r}" for n in skipped]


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
