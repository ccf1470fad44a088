"""The published test vectors."""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[2] / "conformance/vectors"


def published(name):
    return json.loads((FOLDER / name).read_bytes())


UPDATES = {vector["name"]: vector for vector in published("updates.json")}


def whole_gradient(update):
    gradient = np.zeros(np.shape(update["values"]), "float32")
    np.add.at(gradient, update["rows"], update["gradients"])
    return gradient


def assert_close(actual, expected, tolerance=2e-6):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=tolerance)
