"""What a mistyped command line is told."""

import numpy as np
import pytest

import embzarr


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    embzarr.write("c", {"t": np.ones((10, 2), np.float32)})
    np.save("t.npy", np.ones((10, 2), np.float32))
    (tmp_path / "ids.txt").write_text("5\n")


@pytest.mark.parametrize(
    ("command", "phrases"),
    [
        ("--vers", ["usage: embzarr [-h]"]),
        ("verify c --qu", ["usage: embzarr verify", "unrecognized arguments: --qu"]),
        ("conformance reader --valid -- true", ["usage: embzarr conformance reader", "arguments: --valid"]),
        ("rows c t 5 --form csv", ["usage: embzarr rows [options] PATH TABLE [ID ...]", "arguments: --form"]),
        ("rows c t ids.txt", ["'ids.txt' is not an id", "--ids-file"]),
        ("export c t 0:5 out.npy", ["the output name '0:5'"]),
        ("stats c --html=", ["'' is not a path"]),
        ("import t.npy new --table u", ["no source tensor 'u'; there are: 't'"]),
        ("import t.npy new --skip u", ["'u'", "matches none of 't'", "--skip"]),
    ],
)
def test_wrong_usage_names_the_cause(cli, command, phrases):
    status, out, err = cli(*command.split())
    assert (status, out) == (2, "")
    assert [phrase for phrase in phrases if phrase not in err] == []


@pytest.mark.parametrize(
    "url", ["http://me:s3cret@127.0.0.1/c", "s3://bucket/c?sig=s3cret", "http:/me:'\\s3cret\"@127.0.0.1/c"]
)
@pytest.mark.parametrize(
    "command",
    [
        "{}",
        "info c {}",
        "info c --json --other={}",
        "quantize c new --bits={}",
        "archive c new --compression {}",
        "rows c t --ids-file {}",
        "export c t {}",
        "export c t {}.npy",
        "stats c --html {}",
    ],
)
def test_a_url_in_the_wrong_place_is_not_repeated(cli, command, url):
    status, out, err = cli(*command.format(url).split())
    assert status == 2 and "s3cret" not in out + err


@pytest.mark.parametrize("command", ["import t.npy new", "archive c new"])
def test_compression_none(cli, command, tmp_path):
    assert cli(*command.split(), "--compression", "none").status == 0
    assert np.ones(20, np.float32).tobytes() in (tmp_path / "new/tables/t/weight/c.0.0").read_bytes()


@pytest.mark.parametrize("before", [["rows", "c"], ["rows", "c", "t"], ["nearest", "c", "t"]])
def test_a_url_in_the_place_of_a_table_or_an_id_loses_its_secrets(cli, before):
    status, out, err = cli(*before, "http://reader:dummy-secret@127.0.0.1/x?signature=dummy-secret")
    assert status and "127.0.0.1/x" in err and "dummy-secret" not in out + err
