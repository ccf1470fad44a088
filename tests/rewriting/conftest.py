import pytest

from tests.support.histories import small_files, write_run


@pytest.fixture
def run(tmp_path, monkeypatch):
    small_files(monkeypatch)
    write_run(tmp_path / "run")
    return tmp_path / "run"
