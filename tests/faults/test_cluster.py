"""What a real cluster adds: restarts under torchrun, hosts with several interfaces, and NFS's caches."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import embzarr
from embzarr.torch import load, save
from tests.faults.cluster_job import RESTARTS
from tests.support.ranks import on_ranks

JOB = ["-m", "tests.faults.cluster_job"]


def launch(*command):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=240)


def test_workers_that_torchrun_restarts_never_dial_dead_ones(tmp_path):
    options = f"--nproc-per-node=2 --max-restarts={RESTARTS} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split(), "--local-addr=127.0.0.1"]
    launch(*torchrun, *JOB, "restarted", tmp_path)
    assert embzarr.open(tmp_path / f"step-{RESTARTS + 1}").step == RESTARTS + 1


def test_hosts_whose_names_lead_to_loopback(tmp_path):
    namespace = ["unshare", "--map-root-user", "--net"]
    probe = [*namespace, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs `unshare`, `ip` and the right to make network namespaces")
    launch(*namespace, sys.executable, *JOB, "two_hosts", tmp_path)
    for rank in (0, 1):
        outcomes = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert outcomes["no setting"] == outcomes["NCCL's setting"] == "saved"
        assert "set GLOO_SOCKET_IFNAME to" in outcomes["a wrong setting"]


class CachedMisses:
    """As an NFS client does, repeats a failed lookup's answer until the folder above is listed."""

    def __init__(self):
        self.misses, self.repeated = set(), 0

    def looking_up(self, call):
        def cached(path, *arguments, **options):
            if self.misses & {Path(path), *Path(path).parents}:
                self.repeated += 1
                raise FileNotFoundError(path)
            return call(path, *arguments, **options)

        return cached

    def listing(self, call):
        def fresh(path):
            entries = self.looking_up(call)(path)
            self.misses = {miss for miss in self.misses if miss.parent != Path(path)}
            return entries

        return fresh


def test_other_hosts_see_a_new_folder_in_spite_of_a_cached_miss(tmp_path):
    folder = tmp_path / "jobs/run"

    @on_ranks(2)
    def repeated():
        cache = CachedMisses()
        calls = {name: cache.looking_up(getattr(os, name)) for name in ("stat", "lstat", "open")}
        torch.manual_seed(0)
        model = torch.nn.Embedding(300_000, 4)
        with mock.patch.multiple(os, scandir=cache.listing(os.scandir), **calls):
            cache.misses = {tmp_path / "jobs"} if dist.get_rank() else set()
            save(folder / "step-1", model)
            cache.misses = {folder / "step-1"} if dist.get_rank() else set()
            assert load(folder / "step-1", model).loaded == ["weight"]
        return cache.repeated

    assert repeated[1] >= 2
