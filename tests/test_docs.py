"""Run the examples in the manual, follow its links, and hold it to the public names and flags."""

import inspect
import io
import json
import logging
import os
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import embzarr
import embzarr.torch
import embzarr.torchrec
from embzarr.checkpoint.builder import Builder
from embzarr.cli import COMMANDS, main, parser_for
from embzarr.conformance.reference import answer
from embzarr.format.root import RunRecord
from embzarr.format.row_space import IdMap
from embzarr.torchrec import save
from tests.importers.sources import USER, save_with
from tests.support.damage import flip_bit
from tests.support.models import Job, Table
from tests.support.printed import assert_printed, commands_in
from tests.support.tables import FREE, add

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ALL_PAGES = [*PAGES, *sorted(ROOT.glob("conformance/*.md"))]
RUNNABLE = [page for page in PAGES if re.search("```(python|console)", page.read_text())]
MANUAL = "".join(page.read_text() for page in ALL_PAGES if page.name != "api.md")
VALUES = np.ones((2, 4), np.float32)


def blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_other_inputs():
    optimizer = {"state": {USER: {"sum": torch.ones(2, 4)}}}
    save_with("dcp", {"model": {USER: torch.ones(2, 4)}, "optimizer": optimizer}, "old/step-100")
    np.save("items.npy", VALUES)
    safetensors.numpy.save_file({"wte.weight": VALUES}, "model.safetensors")
    id_map = IdMap("hashed", (0, 2), FREE, {"raw_ids": "int64"}, {"hashes_input": False})
    with Builder("search", RunRecord.checked(None, None)) as builder:
        add(builder, "query", VALUES, more={"id_map/raw_ids": np.array([-7, 8812734401])}, row_space=id_map)


def shell(command):
    if (program := command.split()[0]) in ("par2", "ssh-keygen") and not shutil.which(program):
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"needs {program}")
    return subprocess.run(command, shell=True, capture_output=True).returncode


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, caplog, capsys):
    """A block of text is the output of the Python before it."""
    caplog.set_level(logging.NOTSET, "embzarr")  # so that the level that a page sets is undone
    monkeypatch.chdir(tmp_path)
    job = Job([Table("user", rows=1000, dim=64), Table("item", rows=500, dim=64)], "adagrad", sharded=False)
    save("step-100", job.train([0]).model, job.optimizer, step=100)
    write_other_inputs()
    names = {"model": job.model, "optimizer": job.optimizer, "train_step": lambda: job.train([1])}
    # The adapter in the writer's guide serves requests from standard input.
    names["my_write"] = embzarr.write
    monkeypatch.setattr(
        "sys.stdin", io.StringIO('{"op": "hello"}\n{"op": "write", "path": "c", "checkpoint": {}}')
    )
    for language, code in blocks(page, "python|console|text"):
        printed = capsys.readouterr().out
        if language == "python":
            exec(code, names)
        elif language == "text":
            assert_printed(code, printed)
        for command, shown in commands_in(code) if language == "console" else ():
            program, *arguments = shlex.split(command)
            assert (main(arguments) if program == "embzarr" else shell(command)) == 0, command
            printed = capsys.readouterr().out
            if shown:
                assert_printed(shown, printed)


def test_parity_mends_an_archive_and_a_signature_exposes_a_forgery(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = "".join(code for _, code in blocks(ROOT / "docs/keeping.md", "console"))
    commands = [command for command, _ in commands_in(shown) if not command.startswith(("embzarr", "rm"))]
    create, repair, *signing, check_signature, check_sums = commands
    for seed, name in enumerate(["kept", "forged"]):
        embzarr.write(f"{name}-source", {"t": np.random.default_rng(seed).random((2000, 16))})
        embzarr.archive(f"{name}-source", name)
    embzarr.archive("kept-source", "kept.zip")
    assert list(map(shell, [create, *signing, check_signature, check_sums])) == [0] * 6

    flip_bit(Path("kept.zip"), Path("kept.zip").stat().st_size // 2)
    assert not embzarr.verify("kept.zip").ok
    assert shell(repair) == 0 and embzarr.verify("kept.zip").ok

    signed = Path("kept/SHA256SUMS").read_bytes()
    shutil.copytree("forged", "kept", dirs_exist_ok=True)
    assert embzarr.verify("kept").ok and shell(check_signature) != 0
    Path("kept/SHA256SUMS").write_bytes(signed)
    assert shell(check_signature) == 0 and shell(check_sums) != 0


def test_every_page_that_shows_output_is_run():
    """tests/test_examples.py runs the first page."""
    assert {page.name for page in PAGES if blocks(page, "text") and page not in RUNNABLE} == {
        "getting-started.md"
    }


def test_the_protocols_example_is_a_checkpoint(path):
    example = json.loads(blocks(ROOT / "conformance/PROTOCOL.md", "json")[-1][1])
    assert answer({"op": "write", "path": str(path), "checkpoint": example}) == {"status": "ok"}
    table = embzarr.open(path).tables["user"]
    assert (table.weight[:].tolist(), table.optimizer.state["sum"][:].tolist()) == ([[1, 2]], [[3]])


def flags(parser):
    for action in parser._actions:
        yield from action.option_strings
        for subparser in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from flags(subparser)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_manual(command):
    assert set(flags(parser_for(command))) - {"-h", "--help", "--version"} <= set(
        re.findall(r"(?<![a-z])--?[a-z][a-z-]*", MANUAL)
    )


@pytest.mark.parametrize(
    "module", [embzarr, embzarr.torch, embzarr.torchrec], ids=lambda module: module.__name__
)
def test_every_public_name_and_option_is_in_the_manual(module):
    names = set(module.__all__)
    for value in (getattr(module, name) for name in module.__all__):
        methods = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
        public = {name: method for name, method in methods if name == "__init__" or name[0] != "_"}
        names |= public.keys() - {"__init__"}
        for function in filter(inspect.isroutine, [value, *public.values()]):
            parameters = inspect.signature(function).parameters.values()
            names |= {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.DOTALL))
    assert names - set(re.findall(r"\w+", code)) == set()


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)", page.read_text()):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_api_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text() == made, "run python docs/make_api.py"


def test_the_first_script_is_shown_whole():
    shown = blocks(ROOT / "docs/getting-started.md", "py")[0][1]
    assert shown == (ROOT / "reference/examples/first_run.py").read_text()
