import pytest

from embzarr.format import grid


@pytest.fixture
def tiny_files(monkeypatch):
    """Small arrays get many chunks and files."""
    monkeypatch.setattr(grid, "CHUNK_BYTES", 64)
    monkeypatch.setattr(grid, "FILE_BYTES", 256)
