"""word2vec and GloVe files, as gensim writes them and as people save them."""

import gzip

import numpy as np
import pytest

import embzarr
from embzarr import import_checkpoint
from tests.importers.common import assert_refused

WORDS = ["PAR1", ",", "#", '"', "1990", "nan", "naïve", "東京", "a\xa0b", "\x85", "x\u2028y", "</s>"]
TEXT = "2 3\nthe 0.5 -1 2e-3\nof 1.5 0 .25\n"
BINARY = (
    b"2 3\nthe "
    + np.float32([0.5, -1, 2e-3]).tobytes()
    + b"\nof "
    + np.float32([1.5, 0, 0.25]).tobytes()
    + b"\n"
)
GLOVE = TEXT.removeprefix("2 3\n")


@pytest.fixture
def run(cli, tmp_path, path):
    def run(content):
        (tmp_path / "words.vec").write_bytes(content.encode() if isinstance(content, str) else content)
        return cli("import", tmp_path / "words.vec", path)

    return run


@pytest.mark.parametrize(
    ("name", "options", "tool"),
    [
        ("words.txt", {}, "word2vec text"),
        ("words.txt.gz", {"write_header": False}, "GloVe text"),
        ("words.bin", {"binary": True}, "word2vec binary"),
        ("words.bin.gz", {"binary": True}, "word2vec binary"),
    ],
)
@pytest.mark.slow
def test_what_gensim_wrote(name, options, tool, tmp_path, path):
    words = WORDS + [f"w{i}" for i in range(900)]  # more than one block of the file
    vectors = pytest.importorskip("gensim.models").KeyedVectors(300)
    vectors.add_vectors(words, np.random.default_rng(0).normal(size=(len(words), 300)))
    vectors.save_word2vec_format(str(tmp_path / name), **options)
    report = import_checkpoint(tmp_path / name, path)
    table = embzarr.open(path).tables["words"]
    assert (report.tool, report.warnings, table.ids[:].tolist()) == (tool, [], words)
    np.testing.assert_array_equal(table.weight, vectors.vectors)


@pytest.mark.parametrize(
    "content",
    [
        *(BINARY, BINARY.replace(b"\nof", b"of")[:-1], gzip.compress(BINARY, mtime=0)),
        *(GLOVE.replace(" ", separator) for separator in (",", ", ", " , ", ";")),
        '"V1" "V2" "V3"\n"the" 0.5 -1 2e-3\n"of" 1.5 0 .25\n',
        '"the" 0.5 -1 2e-3\n"of" 1.5 0 .25\n',
        " id ,0,1,2\n" + GLOVE.replace(" ", ","),
        "word,x,y,z,\n" + GLOVE.replace(" ", ",").replace("\n", ",\n") + ",,,,\n",
        *(
            change(text)
            for text in (TEXT, GLOVE)
            for change in (
                lambda text: "\ufeff" + text.replace("\n", "\r\n"),
                lambda text: text.replace("\n", "\r"),
                lambda text: text.replace("\n", "\r\n").encode("utf-16"),
                lambda text: ("\ufeff" + text).encode("utf-16-be"),
                lambda text: text.replace("\n", " \n"),
                lambda text: text.replace(" ", "\t"),
                lambda text: text.replace("the ", "the\t").replace("of ", "of\t"),
                lambda text: "\n" + text.replace("\n", "\n\n  ").replace(" ", "  "),
            )
        ),
    ],
)
def test_every_way_of_saving_gives_the_same_table(content, run, path):
    assert "warning" not in run(content).err
    table = embzarr.open(path).tables["words"]
    assert table.ids[:].tolist() == ["the", "of"]
    np.testing.assert_array_equal(table.weight, np.float32([[0.5, -1, 2e-3], [1.5, 0, 0.25]]))


@pytest.mark.parametrize(
    ("content", "words", "note"),
    [
        (TEXT.replace("of", "new  york"), ["the", "new  york"], "spaces in them"),
        (GLOVE.replace("the", ". . ."), [". . .", "of"], "spaces in them"),
        ("item 1\t0.5\t1\nitem 2\t1.5\t1\n", ["item 1", "item 2"], ""),
        ('the 0.5\n"of" 1\n" 2\n"a b" 3\n', ["the", '"of"', '"', "a b"], ""),
        ("a 1 2 3\nb 4 5 6\n", ["a", "b"], ""),
        ("pad 0 0 0\nb 0.5 1.5 2\n", ["pad", "b"], ""),
        ("pad 0.0 1.0 2.0\nb 0.5 1.5 2\n", ["pad", "b"], ""),
        ("2 3\nid 0 1 2\nb 0.5 1.5 2\n", ["id", "b"], ""),
        ("07 0.5\n7 1\n", ["07", "7"], "became its id"),
        ("PAR1 0.5\n", ["PAR1"], ""),
    ],
)
def test_what_is_doubtful_is_said(content, words, note, run, path):
    assert note in run(content).err
    assert embzarr.open(path).tables["words"].ids[:].tolist() == words


@pytest.mark.parametrize(
    ("content", "status", "fault"),
    [
        (TEXT.replace("2 3", "3 3"), 1, "2 whole rows, and its header gives 3"),
        (TEXT.replace("2 3", "1 3"), 1, "line 3 is past"),
        (TEXT.replace("2 3", "2 2"), 1, "line 2 ('the') has 3 numbers"),
        (TEXT.replace("2 3", "2 4"), 1, "line 2 ('the') has 3 numbers"),
        (GLOVE[:-5] + "\n", 1, "line 2 ('of') has 2 numbers"),
        (
            GLOVE[:-1],
            1,
            "line 2 has no line break at its end, so the file may be cut off; if it is whole, add",
        ),
        ("foo 0 1 2\n" + GLOVE, 1, "line 1 could be the vector of 'foo', or the numbers of the columns"),
        ("id 0 2 5\n" + GLOVE, 1, "could be the vector"),
        ("id 0.0 1.0 2.0\n" + GLOVE, 1, "could be the vector"),
        ("id 0 1\na 5 7\n", 1, "could be the vector"),
        ("id 2 0 1\n" + GLOVE, 1, "could be the vector"),
        ("id,d0,d10,d2\na,0.5,1,2\n", 1, "line 1 has the column 'd2' after 'd10'"),
        ("id 0 1 2\n", 1, "could be the vector"),
        (f"id 0 1 2\n{GLOVE}id 0 1 2\n", 1, "line 4 repeats the names of the columns"),
        ("My vectors\n" + GLOVE, 1, "line 1 ('My vectors') is no vector"),
        ("a NA NA NA\n" + GLOVE, 1, "line 1 is no vector"),
        (",id,0,1\n0,17,0.5,1\n", 1, "do not name an id and then its dimensions"),
        ("id,d0,d1,count\na,0.5,1,70\n", 1, "do not name an id"),
        ("d0,d1,d2\n1,0.5,1\n", 1, "do not name an id"),
        (" id 0 1\n0 a 0.5 1\n", 1, "line 2 has 'a' after its word"),
        ("0 a 0.5 1\n1 b 0.5 1\n", 1, "line 1 has 'a' after its word"),
        ("a\tnoun\t0.5\n", 1, "line 1 has 'noun' where a number"),
        ("a\t\t0.5\t1\nb\t0.5\t\t1\n", 1, "line 1 has '' where a number"),
        ("a 0.5\t1\t2\n", 1, "0.5 before its first tab"),
        ("word\ta\tb\tc\nthe\t0.5\t1\tn/a\n", 1, "line 2 has 'n/a' where a number"),
        ("the,0.5,1,noun\n", 1, "line 1 has 'noun' where a number"),
        ("a;0,5;1,5\n", 1, "line 1 has '0,5'"),
        ("a,0.5,1\n,1.5,2\n", 1, "line 2 has no word"),
        ("1 5 7\n2 4 4\n", 3, "put the line '2 2' above them"),
        (GLOVE.replace("of", "route 66"), 1, "line 2 ('route') has 4 numbers"),
        (TEXT.replace("of", "the"), 1, "line 3 repeats the word 'the' of line 2"),
        (TEXT.replace("0.5", "0,5"), 1, "line 2 has '0,5'"),
        (TEXT.replace("1.5", "1_5"), 1, "line 3 has '1_5'"),
        (TEXT.replace("1.5", "1e99"), 1, "too large"),
        (TEXT.replace("of", "é").encode("latin1"), 1, "line 3 has the word b'\\xe9', not UTF-8"),
        (TEXT.encode("utf-16")[:-1], 1, "damaged or cut off"),
        ("0.5 1 2\n0.25 1 2\n", 3, "not words"),
        ("word,meaning\nthe,article\n", 3, "this is not"),
        (BINARY.replace(b"2 3", b"2 2"), 1, "row 2"),
        (BINARY.replace(b"2 3", b"1 3"), 1, "row 2 is past"),
        (BINARY + b"more", 1, "too long"),
        (gzip.compress(BINARY, mtime=0)[:-4], 1, "cut off"),
    ],
)
def test_faults_are_named(content, status, fault, run, path):
    assert_refused(run(content), path, status, "words.vec", fault)


@pytest.mark.parametrize("separator", ["\t", " ", ",", ";"])
@pytest.mark.parametrize("index", [None, "id", "movieId"])
@pytest.mark.parametrize("columns", [None, [1, 2, 3], ["dim_0", "dim_1", "dim_2"], False])
@pytest.mark.parametrize("words", [["a,b", "new york", 'say "hi"', "route 66", "id"], [0, 1, 2, 30, 4]])
def test_what_pandas_wrote(separator, index, columns, words, run, path):
    pandas = pytest.importorskip("pandas")
    values = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    frame = pandas.DataFrame(values, pandas.Index(words, name=index), columns or None)
    result = run(frame.to_csv(sep=separator, header=columns is not False))
    assert result.status == 0 and ("line 1 names the columns" in result.err) == (columns is not False)
    table = embzarr.open(path).tables["words"]
    assert table.ids[:].tolist() == list(map(str, words))
    np.testing.assert_array_equal(table.weight, values)


@pytest.mark.parametrize("text", [TEXT, GLOVE, "id,a,b,c\n" + GLOVE.replace(" ", ",")])
def test_text_cut_anywhere_inside_a_line(text, run, path):
    for length in range(1, len(text)):
        if text[length - 1] != "\n":
            assert run(text[:length]).status and not path.exists(), text[:length]


def test_a_binary_file_cut_anywhere(run, path):
    for length in range(3, len(BINARY) - 1):
        assert_refused(run(BINARY[:length]), path, 1, "words.vec")


def test_a_long_gzip_file_that_fails_its_crc(run, path):
    data = gzip.compress("".join(f"{'w' * 999}{i} 0.5\n" for i in range(2000)).encode())
    assert_refused(run(data[:-8] + bytes(4) + data[-4:]), path, 1, "words.vec", "damaged", "CRC")


def test_the_words_are_the_only_ids(cli, tmp_path, path):
    (source := tmp_path / "words.vec").write_text(TEXT)
    assert_refused(cli("import", source, path, "--ids", "words"), path, 2, "leave out ids=", "--ids")
