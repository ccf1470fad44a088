"""The commands on checkpoints of plain PyTorch models."""

import json

import torch

import embzarr.torch


def test_stats_counts_the_rows_that_sparse_adam_never_touched(cli, path):
    model = torch.nn.ModuleDict({"user": torch.nn.Embedding(10, 4, sparse=True)})
    # Under Adam, this beta2 would leave nothing of the first step's state.
    optimizer = torch.optim.SparseAdam(list(model.parameters()), betas=(0.9, 0.01))
    for ids in [[1, 8], *[[3]] * 30]:
        optimizer.zero_grad()
        model["user"](torch.tensor(ids)).sum().backward()
        optimizer.step()
    embzarr.torch.save(path, model, optimizer)
    (table,) = json.loads(cli("stats", path, "--json").out)["tables"]
    assert (table["optimizer"], table["untouched_rows"]["first"]) == ("SparseAdam", [0, 2, 4, 5, 6, 7, 9])
