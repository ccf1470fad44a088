"""Write api.md from the docstrings of the public names: python docs/make_api.py"""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import embzarr
import embzarr.dcp
import embzarr.lightning
import embzarr.torch

PAGE = Path(__file__).with_name("api.md")
MODULES = {
    embzarr: "None of this needs torch.",
    embzarr.torch: "`embzarr.torchrec` has the same names and arguments, and adds `PipelineLoader`.",
    embzarr.dcp: "See [moving from DCP](migrating.md).",
    embzarr.lightning: "It needs the `lightning` extra.",
}
MADE_BY_USERS = ("CheckpointManager", "EmbzarrStrategy", "Follower", "OptimizerState", "Run", "Writer")


def signature(name: str, function: Any) -> str:
    plain = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty) for each in plain.parameters.values() if each.name != "self"
    ]
    text = name + str(plain.replace(parameters=parameters, return_annotation=plain.empty))
    return textwrap.fill(text, 110, subsequent_indent="    ")


def prose(value: Any) -> str:
    """A docstring as Markdown, with its `Args:` as a list."""
    text, _, arguments = (inspect.getdoc(value) or "").partition("\nArgs:\n")
    items: list[str] = []
    for line in textwrap.dedent(arguments).splitlines():
        if line.startswith(" "):
            items[-1] += f" {line.strip()}"
        elif line:
            names, _, meaning = f"{line} ".partition(": ")
            items.append(f"- `{names.replace(', ', '`, `')}`: {meaning}".rstrip())
    return "\n\n".join(filter(None, [text.strip(), "\n".join(items)]))


def attributes(cls: type) -> Iterator[tuple[str, str]]:
    """Those that a string follows in the source, which Python itself does not keep."""
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        body = node.body if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
        for first, second in itertools.pairwise(body):
            if isinstance(first, ast.Assign | ast.AnnAssign) and isinstance(second, ast.Expr):
                target = first.target if isinstance(first, ast.AnnAssign) else first.targets[0]
                if isinstance(second.value, ast.Constant):
                    yield ast.unparse(target).removeprefix("self."), str(second.value.value)


def members(cls: type) -> Iterator[str]:
    """A class that extends another library's is used through that library, so its methods are left out."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("embzarr")]
    if not issubclass(cls, Exception) and len(ours) < len(cls.__mro__) - 1:
        return
    for base in ours[:1] if issubclass(cls, Exception) else reversed(ours):
        found = [(name, text, name) for name, text in attributes(base)]
        for name, value in vars(base).items():
            if inspect.isfunction(value) or inspect.isdatadescriptor(value) or hasattr(value, "attrname"):
                found.append(
                    (name, prose(value), signature(name, value) if inspect.isfunction(value) else name)
                )
        for name, text, shown in found:
            if not name.startswith("_"):
                assert text, f"{cls.__name__}.{name} has no docstring"
                yield f"- `{' '.join(shown.split())}`: {textwrap.indent(text, '  ').strip()}"


def section(name: str, value: Any) -> Iterator[str]:
    assert value.__doc__, f"{name} has no docstring"
    yield f"### {name}"
    if not inspect.isclass(value) or name in MADE_BY_USERS:
        yield f"```py\n{signature(name, value)}\n```"
    yield prose(value)
    if inspect.isclass(value):
        yield "\n".join(members(value))


def page() -> str:
    parts = ["# API reference", "`python docs/make_api.py` makes this page from the docstrings."]
    for module, remark in MODULES.items():
        parts += [f"## {module.__name__}", remark]
        for name in module.__all__:
            parts += section(name, getattr(module, name))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
