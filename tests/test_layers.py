"""Imports point down only."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import embzarr

PACKAGE = Path(embzarr.__file__).parent
LAYERS = [
    ["errors", "parallel", "stages", "version"],
    ["messages", "stack"],
    ["format", "display"],
    ["storage"],
    ["array"],
    ["rows"],
    ["checkpoint"],
    ["run", "foreign"],
    ["torch"],
    ["torchrec", "lightning", "analysis"],
    ["rewrite"],
    ["conformance"],
    ["cli", "__init__", "__main__"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
WITH_TORCH = {"torch", "torchrec", "lightning"}
ONLY_IN = {
    "torch": {*WITH_TORCH, "foreign/formats/dcp_writer.py"},
    "torchrec": {"torch"},
    "fbgemm_gpu": {"torch"},
    "lightning": {"lightning"},
    "pytorch_lightning": {"lightning"},
}
"""The layers, or single files, that may import each library."""


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", sorted(entry.stem for entry in PACKAGE.iterdir() if entry.stem in LEVEL))
def test_imports_point_down(layer):
    for file in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        for top, *rest in imports(file):
            assert {layer, file.relative_to(PACKAGE).as_posix()} & ONLY_IN.get(top, {layer}), (
                f"{file} imports {top}"
            )
            if top == "embzarr":
                other = rest[0] if rest and rest[0] in LEVEL else "__init__"
                assert other == layer or LEVEL[other] < LEVEL[layer] or LEVEL[layer] == len(LAYERS) - 1, file
                assert other != "torch" or layer in WITH_TORCH, file


def test_every_module_has_a_layer():
    assert {file.relative_to(PACKAGE).parts[0].removesuffix(".py") for file in PACKAGE.rglob("*.py")} <= set(
        LEVEL
    )


def test_the_core_never_imports_torch(path):
    program = f"""
import sys, numpy, embzarr, embzarr.cli
embzarr.write({str(path)!r}, {{"t": numpy.ones((2, 2))}}, compression="zstd")
embzarr.open({str(path)!r}).tables["t"].weight[:]
assert embzarr.cli.main(["verify", {str(path)!r}]) == 0
assert embzarr.cli.main(["convert", {str(path)!r}, {f"{path}.out"!r}, "--to", "safetensors"]) == 0
assert embzarr.cli.main(["import", {f"{path}.out"!r}, {f"{path}.in"!r}]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
