"""Which releases of torch, FBGEMM and TorchRec fit, and all that differs between them.

TorchRec's classes are recognised by name and never imported, so one that a release lacks costs nothing.
"""

import importlib
import re
import sys
from functools import lru_cache
from importlib import metadata
from typing import Any

from embzarr.errors import CheckpointError

OLDEST = {"torch": (2, 8), "fbgemm_gpu": (1, 3), "torchrec": (1, 3)}

_PACKAGES = ("torch", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")
_TORCH_ADVICE = "Install it with: pip install 'embzarr[torch]'"
_TORCHREC_ADVICE = """\
FBGEMM 1.N and TorchRec 1.N load only with torch 2.(N+5), and FBGEMM's CUDA build only with CUDA.
With a CUDA GPU:  pip install 'embzarr[torchrec]' 'fbgemm-gpu==1.{n}.*' 'torchrec==1.{n}.*'
On CPU:           pip uninstall fbgemm-gpu
                  pip install 'embzarr[torchrec-cpu]' 'fbgemm-gpu-cpu==1.{n}.*'
                  pip install --no-deps 'torchrec==1.{n}.*'
A model with no TorchRec modules needs neither: use embzarr.torch."""


class StackError(CheckpointError, ImportError):
    pass


def require_torch() -> None:
    _require("embzarr.torch needs torch", ["torch"], _TORCH_ADVICE)


def require_torchrec() -> None:
    torch = _release(_installed("torch"))
    is_supported = torch[1:] >= OLDEST["torch"][1:]
    advice = _TORCHREC_ADVICE.format(n=torch[1] - 5 if is_supported else "N")
    _require("embzarr.torchrec needs torch, FBGEMM and TorchRec", list(OLDEST), advice)


def _require(need: str, modules: list[str], advice: str) -> None:
    def error(problem: str) -> StackError:
        found = ", ".join(f"{name} {version}" for name in _PACKAGES if (version := _installed(name)))
        return StackError(f"{need}, but {problem}\nInstalled: {found or 'none of them'}.\n{advice}")

    for name in modules:
        try:
            module = importlib.import_module(name)
        except Exception as cause:  # a mismatched FBGEMM raises OSError or AttributeError
            raise error(f"importing {name} failed: {cause}") from cause
        # Builds from source call themselves 0.x or a date, and are given their chance.
        version = getattr(module, "__version__", None) or _installed(name)
        if (1, 0) <= _release(version) < OLDEST[name]:
            raise error(f"{name} {version} is older than {'.'.join(map(str, OLDEST[name]))}")


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:2]))


def class_names(value: object, *packages: str) -> tuple[str, ...]:
    """The names of the value's class and its bases. With `packages`, only of those defined there."""
    cls: Any = type(value)
    return _class_names(cls, packages)


@lru_cache(maxsize=1024)
def _class_names(cls: type, packages: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        c.__name__ for c in cls.__mro__ if not packages or c.__module__.partition(".")[0] in packages
    )


def is_torchrec(value: object, *names: str) -> bool:
    """Whether the value is an instance of one of TorchRec's classes of these names."""
    return any(name in names for name in class_names(value, "torchrec"))


def hash_zch_runtime_meta(module: Any) -> Any:
    """From TorchRec 1.6."""
    return getattr(module, "_hash_zch_runtime_meta", None)


def memory_stashing_manager() -> Any:
    """Later releases of TorchRec have one. None unless the program has imported it."""
    return getattr(sys.modules.get("torchrec.distributed.memory_stashing"), "MemoryStashingManager", None)


def store_of(group: Any) -> Any:
    """`ProcessGroup.get_group_store` is not in torch 2.8."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return sys.modules["torch.distributed.distributed_c10d"]._get_process_group_store(group)
