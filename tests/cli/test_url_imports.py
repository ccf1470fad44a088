"""`import` from and to a URL, of sources that torch wrote."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_array_equal

import embzarr
from tests.importers.sources import TOOLS, USER, save_with

VALUES = np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32)


@pytest.mark.parametrize("source", [*TOOLS, "user.npy", "model.safetensors", "ranks", "step", "user.txt"])
def test_import(cli, bucket, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if source in TOOLS:
        save_with(source, {"net": {USER: torch.from_numpy(VALUES)}}, tmp_path / source)
    np.save("user.npy", VALUES)
    safetensors.numpy.save_file({USER: VALUES}, "model.safetensors")
    (tmp_path / "ranks").mkdir()
    torch.save({USER: torch.from_numpy(VALUES)}, "ranks/0.pt")
    save_with("dcp", {USER: torch.from_numpy(VALUES)}, tmp_path / "step/model")
    lines = (f"w{i} {' '.join(map(str, row))}\n" for i, row in enumerate(VALUES))
    (tmp_path / "user.txt").write_text("".join(lines))
    for file in filter(lambda file: file.is_file(), tmp_path.rglob("*")):
        bucket.put(str(file.relative_to(tmp_path)), file.read_bytes())
    remote = f"{bucket.url}/{source}"
    for old, new in (remote, "new"), (source, f"{bucket.url}/up"), (remote, f"{bucket.url}/across"):
        assert cli("import", old, new).status == 0
        assert_array_equal(embzarr.open(new).tables["user"].weight, VALUES)
