"""word2vec and GloVe files, as gensim writes them and as people save them."""

import gzip

import numpy as np
import pytest

import embzarr
from embzarr.importers import import_checkpoint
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
        *(
            change(text)
            for text in (TEXT, GLOVE)
            for change in (
                lambda text: "\ufeff" + text.replace("\n", "\r\n"),
                lambda text: text.replace("\n", "\r"),
                lambda text: text.replace("\n", " \n"),
                lambda text: text.replace(" ", "\t"),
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
    ("content", "words", "warning"),
    [
        (TEXT.replace("of", "new  york"), ["the", "new  york"], "spaces in them"),
        (GLOVE.replace("the", ". . ."), [". . .", "of"], "spaces in them"),
        (GLOVE[:-1], ["the", "of"], "no line break"),
        ("07 0.5\n7 1\n", ["07", "7"], "became its id"),
        ("PAR1 0.5\n", ["PAR1"], ""),
    ],
)
def test_what_is_doubtful_is_said(content, words, warning, run, path):
    assert warning in run(content).err
    assert embzarr.open(path).tables["words"].ids[:].tolist() == words


@pytest.mark.parametrize(
    ("content", "status", "fault"),
    [
        (TEXT.replace("2 3", "3 3"), 1, "2 whole rows, and its header gives 3"),
        (TEXT.replace("2 3", "1 3"), 1, "line 3 is past"),
        (TEXT.replace("2 3", "2 2"), 1, "line 2 ('the') has 3 numbers"),
        (TEXT.replace("2 3", "2 4"), 1, "line 2 ('the') has 3 numbers"),
        (GLOVE[:-5], 1, "line 2 ('of') has 2 numbers"),
        (GLOVE.replace("of", "route 66"), 1, "line 2 ('route') has 4 numbers"),
        (TEXT.replace("of", "the"), 1, "line 3 repeats the word 'the' of line 2"),
        (TEXT.replace("0.5", "0,5"), 1, "line 2 has '0,5'"),
        (TEXT.replace("1.5", "1_5"), 1, "line 3 has '1_5'"),
        (TEXT.replace("1.5", "1e99"), 1, "too large"),
        (TEXT.replace("of", "é").encode("latin1"), 1, "line 3 has the word b'\\xe9', not UTF-8"),
        (TEXT.encode("utf-16"), 3, "UTF-16"),
        ("0.5 1 2\n0.25 1 2\n", 3, "not words"),
        ("word,a,b\nthe,1,2\n", 3, "this is not"),
        (BINARY.replace(b"2 3", b"2 2"), 1, "row 2"),
        (BINARY.replace(b"2 3", b"1 3"), 1, "row 2 is past"),
        (BINARY + b"more", 1, "too long"),
        (gzip.compress(BINARY, mtime=0)[:-4], 1, "cut off"),
    ],
)
def test_faults_are_named(content, status, fault, run, path):
    assert_refused(run(content), path, status, "words.vec", fault)


def test_a_binary_file_cut_anywhere(run, path):
    for length in range(3, len(BINARY) - 1):
        assert_refused(run(BINARY[:length]), path, 1, "words.vec")
