"""Imported once by the process that ranks are forked from."""

import contextlib
import gc

import pytest  # noqa: F401
import torch.distributed  # noqa: F401

with contextlib.suppress(ImportError):  # the CUDA tests need torch alone
    import tests.support.models  # noqa: F401

gc.freeze()  # a collection in a rank would touch, and so copy, every page that it shares
