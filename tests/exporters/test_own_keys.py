"""`convert` writes what the model's own `state_dict()` has, under its keys."""

import pytest
import safetensors.torch
import torch
from torch import nn

import embzarr
from embzarr.torch import load, save

FORMS = {
    "renamed": lambda values: {"other": values},
    "cut into rows": lambda values: {f"row{n}": row for n, row in enumerate(values)},
    "cut into columns": lambda values: {"left": values[:, :1], "right": values[:, 1:]},
    "transposed": lambda values: {"values": values.T},
    "one value of it": lambda values: {"values": values, "corner": values[2, 3]},
    "its bits": lambda values: {"bits": values.view(torch.int32)},
    "narrowed": lambda values: {"values": values.half()},
    "hidden": lambda values: {},
}


class Custom(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.values = form, nn.Parameter(torch.randn(3, 4))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination |= {prefix + name: each for name, each in FORMS[self.form](self.values.detach()).items()}

    def _load_from_state_dict(self, saved, prefix, *_):
        for name, each in FORMS[self.form](self.values.detach()).items():
            each.copy_(saved[prefix + name])


@pytest.mark.parametrize("form", FORMS)
def test_the_converted_file_equals_the_state_dict(tmp_path, form):
    model, other = (nn.ModuleDict({"user": nn.Embedding(5, 2), "custom": Custom(form)}) for _ in range(2))
    save(tmp_path / "saved", model)
    embzarr.archive(tmp_path / "saved", tmp_path / "weights", weights_only=True)
    for source in ("saved", "weights"):
        embzarr.convert(tmp_path / source, out := tmp_path / f"{source}.safetensors", to="safetensors")
        torch.testing.assert_close(safetensors.torch.load_file(out), dict(model.state_dict()), rtol=0, atol=0)
    load(tmp_path / "saved", other)
    assert torch.equal(other.custom.values, model.custom.values)
