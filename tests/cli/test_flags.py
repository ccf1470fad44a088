"""The library names Python arguments, and the command line adds its flags."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embzarr
from embzarr.cli import parser_for
from embzarr.cli.flags import with_flags
from embzarr.messages import warn

IMPORT = parser_for("import").parse_args(["import", "a", "b"]).parser


@pytest.mark.parametrize(
    ("message", "flags"),
    [
        ("lr= must be finite", "--lr"),
        ("the source's state fits neither; leave out optimizer= and lr=.", "--optimizer, --lr"),
        ('pass optimizer="sgd", or weights_only=True', "--optimizer sgd, --weights-only"),
        ("it needs weights_only=False", "no --weights-only"),
        ("name the tables with tables=, as tables= imports nothing else", "--table"),
        ("""pass skip=["a.*", 'b c'] (or step=5)""", "--skip 'a.*' --skip 'b c', --step 5"),
        ("load may need rename= or strict=False", None),
        ("restore(step=) can take it", None),
        ("no tensor 'a lr= b' in /runs/lr=1 or step=5.ckpt", None),
    ],
)
def test_flags_come_from_the_commands_own_parser(message, flags):
    assert with_flags(message, IMPORT) == (f"{message} (on the command line: {flags})" if flags else message)


@given(st.lists(st.sampled_from([*" '\"\\\n[],(0\0", "lr=", "skip=", "True", "weights_only="])).map("".join))
def test_no_text_is_changed_or_dropped(message):
    assert with_flags(message, IMPORT).startswith(message)


def test_an_error_has_flags_on_the_command_line_alone(cli, path, tmp_path):
    embzarr.write(path, {"t": np.ones((1, 2))}, ids={"t": ["a"]})
    with pytest.raises(embzarr.UsageError, match='id_kind="raw"') as caught:
        embzarr.export(path, "t", tmp_path / "a.parquet")
    assert "--" not in caught.value.message
    expected = f"{caught.value.message} (on the command line: --id-kind raw, --id-kind row)"
    _, out, err = cli("export", path, "t", tmp_path / "a.parquet", "--json")
    assert json.loads(out)["error"]["message"] == expected and err == f"embzarr: 't': {expected}\n"
    err = cli("rows", path, "t", "--id-kind", "raw", "x slot= y").err
    assert "'x slot= y'" in err and "--slot" not in err


@pytest.mark.filterwarnings("default")
def test_a_warning_has_flags(cli, path, monkeypatch):
    def verify(*_, **__):
        warn("finite=True checks more")
        raise embzarr.UsageError("stop")

    embzarr.write(path, {"t": np.ones((1, 2))})
    monkeypatch.setattr("embzarr.cli.inspect.verify_store", verify)
    assert "warning: finite=True checks more (on the command line: --finite)\n" in cli("verify", path).err
