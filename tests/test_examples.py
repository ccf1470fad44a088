"""Each example checks its own result, and ends with an error if that is wrong."""

import gzip
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.printed import assert_printed, commands_in

EXAMPLES = Path(__file__).parents[1] / "reference/examples"


RATINGS = Path(__file__).parents[2] / "shared/data/movietweetings/ratings.dat"


def output_of(script, *arguments):
    result = subprocess.run(
        [sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True, timeout=280
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_demo():
    output = output_of("demo.py")
    assert "over 100 resumed steps" in output
    assert "torch imported: False" in output


def test_restart():
    output = output_of("restart.py")
    assert re.search(r"Trained steps 0 to 4[56]\.", output)
    # The kill may come before the background save of step 40 has committed.
    assert re.search(r"Trained steps [34]0 to 59\. The folder holds .*step-50, step-60\.", output)


def test_first_run_prints_what_the_manual_shows(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    torchrun = runpy.run_path(str(EXAMPLES / "launch.py"))["torchrun"]
    page = (EXAMPLES.parents[1] / "docs/getting-started.md").read_text()
    commands = commands_in("".join(re.findall(r"^```text\n(.*?)^```", page, re.DOTALL | re.MULTILINE)))
    assert len(commands) == 5
    for command, shown in commands:
        program, *arguments = command.split()
        if program == "torchrun":
            printed = torchrun(int(arguments[0][-1]), *arguments[1:])
            assert shown in printed.replace(str(tmp_path), "/data")
        else:
            assert_printed(shown, cli(*arguments).out)


def test_catalogue():
    output = output_of("catalogue.py", "--days", "12", *(["--ratings", RATINGS] if RATINGS.exists() else []))
    assert re.search(r"step-1[0-2] .* whole +step-\d+", output), "deltas, though ids arrive each day"
    assert int(re.search(r"After (\d+) updates", output)[1]) > 1 and "exactly what a full load" in output


@pytest.fixture
def read_ratings(tmp_path):
    def read(content):
        (tmp_path / "ratings").write_bytes(content if isinstance(content, bytes) else content.encode())
        return runpy.run_path(str(EXAMPLES / "ratings.py"))["read"](tmp_path / "ratings")

    return read


@pytest.mark.parametrize(
    "content",
    [
        "7::042::3.5::1000\n3::9::4::1001\n",
        "7\t042\t3.5\r\n\r\n3\t9\t4\r\n".encode("utf-16"),
        "\ufeffuserId,movieId,rating,timestamp\n7,042,3.5,1000\n3,9,4,1001\n",
        '"User ID","Item ID","Rating"\n7,"042",3.5 \n3, 9, 4\n',
        'u7,042,3.5,"a stray quote\nu3,9,4,fine\n',
    ],
)
def test_ratings_as_people_save_them(read_ratings, content):
    data = read_ratings(content)
    assert data.users.tolist() == [1, 0]
    assert data.item_ids[data.items].tolist() == ["042", "9"]
    assert data.scores.tolist() == [3.5, 4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((f"7,42,{score}\n3,9,4\n", "line 1: expected user") for score in ("NaN", "inf", "n/a", "")),
        ("user,item,rating\n7,42,#N/A\n3,9,4\n", "line 2: expected user"),
        ("7,42,3\n3,9,4\nTotal,,7\n", "line 3: expected user"),
        ("7,42\n3,9,4\n", "line 1: expected user"),
        ("a,b,c\n7,42,3\n", "line 1: expected user"),
        ("movieId,userId,rating\n42,7,3\n", "line 1: expected .* in that order"),
        (",user_id,item_id,rating\n0,7,42,3\n", "line 1: expected .* in that order"),
        ("u7,i42,n/a\nu3,i9,4\n", "line 1: expected user"),
        ("7 42 3\n", "line 1: .* separated by"),
        ("7;42;3,5\n", "line 1: .* separated by"),
        ("", "holds no lines"),
        (gzip.compress(b"7,42,3\n", mtime=0), "is not text"),
        pytest.param("7" * 200_000, "line 1: expected user", id="long"),
    ],
)
def test_ratings_that_are_refused(read_ratings, content, message):
    with pytest.raises(ValueError, match=message):
        read_ratings(content)


def test_the_demo_refuses_too_few_ratings(tmp_path):
    (tmp_path / "few").write_text("7,42,3\n")
    command = [sys.executable, EXAMPLES / "demo.py", "--ratings", tmp_path / "few"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "at least 5 users and 5 items" in result.stderr
