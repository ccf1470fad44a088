"""The last step of making a frozen folder: what it should hold, and the digests of its files."""

import hashlib
import json

import numpy as np


def seal(folder, made):
    """`made` has each checkpoint's `step`, `arrays` and any `ids`, by its path in the folder."""
    arrays = {
        f"{name}:{key}": values for name, facts in made.items() for key, values in facts["arrays"].items()
    }
    np.savez_compressed(folder / "expected.npz", **arrays)
    facts = {name: {"step": each["step"], "ids": each.get("ids", {})} for name, each in made.items()}
    (folder / "expected.json").write_text(json.dumps(facts) + "\n")
    files = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    sums = (f"{hashlib.sha256((folder / file).read_bytes()).hexdigest()}  {file}\n" for file in files)
    (folder / "SHA256SUMS").write_text("".join(sums))
