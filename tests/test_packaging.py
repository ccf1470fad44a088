"""The installed package works outside the checkout, with its required dependencies alone."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(*command, cwd=None, fails=False):
    result = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, timeout=280)
    assert bool(result.returncode) == fails, result.stdout + result.stderr
    return result.stderr if fails else result.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Shared by both kinds of install, so that the dependencies are installed once."""
    folder = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def programs(request, venv, tmp_path_factory):
    if request.param == "wheel":
        folder = tmp_path_factory.mktemp("dist")
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
        (source,) = folder.glob("*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}@{call('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"
    else:
        pytest.skip("needs a git checkout")
    pip = sys.executable, "-m", "pip", "--python", venv / "bin/python"
    call(*pip, "install", "--no-compile", source)
    yield venv / "bin"
    call(*pip, "uninstall", "--yes", "embzarr")


@pytest.fixture
def run(programs, tmp_path):
    """Runs an installed program in a folder that holds the checkpoint `c`."""

    def run(program, *arguments, fails=False):
        return call(programs / program, *arguments, cwd=tmp_path, fails=fails)

    write = (
        "import embzarr, numpy; embzarr.write('c', {'t': numpy.arange(12, dtype='f4').reshape(4, 3) + 0.5})"
    )
    assert run("python", "-c", f"{write}; print(embzarr.__file__)").startswith(str(programs.parent))
    return run


def test_the_commands_and_their_bundled_files(run, programs, tmp_path):
    run("embzarr", "verify", "c")
    assert "10.5" in run("embzarr", "rows", "c", "t", "3")

    run("embzarr", "archive", "c", "archived")
    assert "[commit-order]" in (tmp_path / "archived/SPEC.md").read_text()
    schemas = [file.relative_to(ROOT) for file in ROOT.glob("schema/*/*.json")]
    assert {file.parent.name for file in schemas} == {"1.0", "1.1", "1.2"}
    assert [file for file in schemas if not (tmp_path / "archived" / file).is_file()] == []

    run("embzarr", "stats", "c", "--html", "page.html")
    assert "font" in (tmp_path / "page.html").read_text().partition("<style>")[2].partition("</style>")[0]

    np.save(tmp_path / "vectors.npy", np.full((2, 2), 7.25, np.float32))
    run("embzarr", "import", "vectors.npy", "imported")
    assert "7.25" in run("embzarr", "rows", "imported", "vectors", "1")

    adapter = programs / "python", "-m", "embzarr.conformance.reference"
    assert "chunk-crc" in run(
        "embzarr", "conformance", "reader", "--case=chunk-crc", "--jobs=1", "--", *adapter
    )


def test_what_needs_an_extra_says_which(run):
    message = run("python", "-c", "import embzarr.torchrec", fails=True)
    assert "Installed: none of them" in message and "embzarr[torchrec-cpu]" in message
    assert "embzarr[parquet]" in run("embzarr", "export", "c", "t", "t.parquet", fails=True)
    assert "No module" in run("python", "-c", "import obstore", fails=True)  # so no request is made
    assert "embzarr[cloud]" in run("embzarr", "info", "s3://bucket/c", fails=True)
