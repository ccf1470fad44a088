"""Names, ids and paths reach a terminal only as text."""

import numpy as np
import pytest

import embzarr
from embzarr.messages import log, warn

CODES = {"\x1b": r"\x1b", "\r": r"\r", "\x7f": r"\x7f", "\x9b": r"\x9b", "\u202e": r"\u202e"}
NAME, SHOWN = "é" + "".join(CODES), "é" + "".join(CODES.values())


def test_errors_warnings_and_log_lines(tmp_path, caplog):
    with pytest.raises(embzarr.CheckpointError) as caught:
        embzarr.open(tmp_path / NAME)
    with pytest.warns(embzarr.CheckpointWarning) as warned:
        warn(NAME)
    log.warning("saved %s", NAME)
    for text in str(caught.value), str(warned[0].message), caplog.messages[0]:
        assert SHOWN in text and text.isprintable()


def test_the_reports_of_import_and_convert(cli, tmp_path):
    source, new = tmp_path / f"{NAME}.npz", tmp_path / f"{NAME}\nnew"
    np.savez(source, **{NAME: np.ones((2, 2)), f"{NAME}2": np.ones((2, 2))})
    for result in [
        cli("import", source, tmp_path / f"{NAME}whole"),
        cli("import", source, new, "--table", NAME),
        cli("convert", new, tmp_path / NAME, "--to", "safetensors"),
    ]:
        text = result.out + result.err
        assert SHOWN in text and text.replace("\n", "").isprintable() and "\nnew" not in text
