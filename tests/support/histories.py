"""Runs of a base and its deltas, made with no torch, and what a reader can get out of a checkpoint."""

import numpy as np

import embzarr

ROWS, WIDTH = 1500, 8


def small_files(monkeypatch):
    monkeypatch.setattr("embzarr.format.grid.CHUNK_BYTES", 2**9)
    monkeypatch.setattr("embzarr.format.grid.FILE_BYTES", 2**13)


def write_run(folder, steps=3, strings=True, compression=None, changed=150):
    """Each delta trains some rows, replaces an id and fills some spare rows. Returns the last ids."""
    random = np.random.default_rng(0)
    name = (lambda n: f"person-{n:05}") if strings else (lambda n: n * 1_000_003 + 2**40)
    ids = [name(n) for n in range(ROWS - 100)]
    weight, squares, other = random.random((3, ROWS, WIDTH), np.float32)
    counts, bias = np.arange(ROWS) + 1, random.random(ROWS, np.float32)
    for step in range(steps + 1):
        state = {"ema": {"user.weight": weight / 2}, "position": {"at": step}}
        with embzarr.Writer(
            folder / f"step-{step}",
            step=step,
            base=folder / "step-0" if step else None,
            compression=compression,
            state=state,
            rank_state={"loader": [{"seen": np.arange(3)}, {"seen": np.arange(step)}]},
        ) as writer:
            optimizer = embzarr.OptimizerState("adagrad", {"sum": squares}, {"lr": 0.1}, step)
            writer.add_table("user.weight", weight, ids=ids, columns={"count": counts}, optimizer=optimizer)
            writer.add_table("other", other[:700])
            writer.add_dense("bias", bias, follows="user.weight")
        rows = random.choice(ROWS - 100, changed, replace=False)
        for values in (weight, squares, counts, bias):
            values[rows] += 1
        ids[step + 7] = name(10_000 + step)
        ids += [name(20_000 + 10 * step + n) for n in range(10)]
    return ids


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def unreadable(array, rows=None):
    """Row by row, wherever a read of many fails."""
    rows = np.arange(len(array)) if rows is None else rows
    try:
        array[rows]
    except embzarr.InvalidCheckpointError:
        half = len(rows) // 2
        return unreadable(array, rows[:half]) | unreadable(array, rows[half:]) if half else {int(rows[0])}
    return set()


def assert_same(a, b):
    assert embzarr.verify(b).ok, embzarr.verify(b)
    assert embzarr.diff(a, b).same, embzarr.diff(a, b)
