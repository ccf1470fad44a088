"""Imports point down only."""

import ast
import re
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import embzarr

PACKAGE = Path(embzarr.__file__).parent
LAYERS = [
    ["errors", "parallel", "stages", "version"],
    ["messages", "stack"],
    ["workers"],
    ["format", "display"],
    ["storage"],
    ["array"],
    ["rows"],
    ["checkpoint"],
    ["run", "foreign"],
    ["torch"],
    ["torchrec", "lightning", "dcp", "analysis"],
    ["rewriting"],
    ["conformance"],
    ["cli", "__init__", "__main__"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
WITH_TORCH = {"torch", "torchrec", "lightning", "dcp"}
ONLY_IN = {
    "torch": {*WITH_TORCH, "foreign/formats/dcp_writer.py", "foreign/converting.py"},
    "torchrec": {"torch/adapters"},
    "fbgemm_gpu": {"torch/adapters"},
    "lightning": {"lightning"},
    "pytorch_lightning": {"lightning"},
}
"""The layers, folders or files that may import each library."""
COMPUTED_IMPORTS = {"__init__.py", "cli/__init__.py", "messages.py", "stack.py"}
"""The files that import a module whose name is in a table or an argument."""
WITHIN_TORCH = [
    ["ranks"],
    ["options", "report"],
    ["live"],
    ["adapters"],
    ["background"],
    ["call"],
    ["saving", "loading"],
    ["api"],
    ["manager", "follower"],
    ["__init__"],
]
MODULES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in sorted(PACKAGE.rglob("*.py"))
}


@cache
def imports(file):
    """Wherever they stand. A string that names one of our modules, as for `import_module`, counts too."""
    found = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in inner}
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("import_module", "import_extra")
        ):
            name = node.args[0]
            if isinstance(name, ast.Constant):
                found.add(name.value)
            else:
                assert file.relative_to(PACKAGE).as_posix() in COMPUTED_IMPORTS, f"{file} computes an import"
    return found


def part(module, depth):
    return [*module.split("."), "__init__", "__init__"][depth]


@pytest.mark.parametrize("layer", LEVEL)
def test_imports_point_down(layer):
    files = [file for module, file in MODULES.items() if part(module, 1) == layer]
    assert files
    for file in files:
        for module in imports(file):
            allowed = ONLY_IN.get(part(module, 0), {layer})
            assert any(file.is_relative_to(PACKAGE / each) for each in allowed) or layer in allowed, (
                f"{file} imports {module}"
            )
            if module in MODULES and (other := part(module, 1)) != layer:
                assert LEVEL[other] < LEVEL[layer] or LEVEL[layer] == len(LAYERS) - 1, (file, module)
                assert other != "torch" or layer in WITH_TORCH, (file, module)


def test_imports_point_down_within_torch():
    level = {name: number for number, names in enumerate(WITHIN_TORCH) for name in names}
    inside = {module: part(module, 2) for module in MODULES if part(module, 1) == "torch"}
    for module, room in inside.items():
        for other in imports(MODULES[module]) & inside.keys():
            assert inside[other] == room or level[inside[other]] < level[room], (module, other)


def test_no_modules_import_each_other():
    graph = {module: imports(file) & MODULES.keys() - {module} for module, file in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_every_round_of_a_save_or_a_load_is_in_its_steps():
    rounds = re.compile(r"\.(gather_broadcast|gather_scatter|on_rank_0|barrier)\(")
    with_rounds = {module for module, file in MODULES.items() if rounds.search(file.read_text())}
    assert with_rounds == {
        "embzarr.torch.saving.steps",
        "embzarr.torch.loading.steps",
        "embzarr.torch.manager",
        "embzarr.torch.follower",
        "embzarr.torch.ranks.collective",
        "embzarr.torch.ranks.preemption",
        "embzarr.lightning.strategy",
        "embzarr.dcp.saving",
        "embzarr.dcp.loading",
    }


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
