"""The manual's page on ids, run with no torch, and its results against plain arithmetic."""

import pickle
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import embzarr

ROOT = Path(__file__).parents[1]
RATINGS = ROOT.parent / "shared/data/movietweetings/ratings.dat"
STAND_IN, *STEPS = re.findall(
    r"^```python\n(.*?)^```", (ROOT / "docs/ids.md").read_text(), re.DOTALL | re.MULTILINE
)
RESULTS = """
import pickle
with open("results", "wb") as file:
    pickle.dump([list(neighbours), longest, frame.height, moved], file)
"""


def write_real_movies(folder):
    """A movie's vector is the sum of its raters' random vectors: on Monday, of all but the last ratings."""
    users, movies, *_ = zip(*(line.split("::") for line in RATINGS.read_text().splitlines()), strict=True)
    names, rows = np.unique([f"tt{movie}" for movie in movies], return_inverse=True)
    raters = np.array(users, int)
    tastes = np.random.default_rng(0).standard_normal((raters.max() + 1, 16), np.float32)[raters]
    for day, seen in ("monday", len(rows) * 9 // 10), ("tuesday", len(rows)):
        vectors = np.zeros((len(names), 16), np.float32)
        np.add.at(vectors, rows[:seen], tastes[:seen])
        embzarr.write(folder / day, {"movie": vectors}, ids={"movie": names})
    counts = Counter(movies)
    (folder / "facts.csv").write_text("id,ratings\n" + "".join(f"tt{m},{n}\n" for m, n in counts.items()))


@pytest.mark.slow
@pytest.mark.parametrize("data", ["stand-in", "real"])
def test_the_page_gives_the_right_answers_with_no_torch(tmp_path, data):
    if data == "real":
        if not RATINGS.exists():
            pytest.skip(f"needs {RATINGS}")
        write_real_movies(tmp_path)
    program = ["import sys; sys.modules['torch'] = None", STAND_IN * (data == "stand-in"), *STEPS, RESULTS]
    subprocess.run([sys.executable, "-c", "\n".join(program)], cwd=tmp_path, check=True)
    nearest, longest, height, moved = pickle.loads((tmp_path / "results").read_bytes())

    before, table = (embzarr.open(tmp_path / day).tables["movie"] for day in ("monday", "tuesday"))
    names, vectors = table.ids[:], table[:].astype(float)
    norms = np.linalg.norm(vectors, axis=1)
    cosines = vectors @ vectors[names.tolist().index("tt1074638")] / norms
    assert nearest == names[np.argsort(-cosines, stable=True)[1:11]].tolist()
    assert [row[0] for row in longest] == names[np.argsort(-norms)[:5]].tolist() and height == len(names)
    assert moved == names[np.argsort(-np.linalg.norm(vectors - before[:], axis=1))[:5]].tolist()
