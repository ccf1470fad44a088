"""Two torchrun nodes on loopback. Starting them is slow, so one job meets every case."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.servers import free_ports
from tests.faults.jobs import assert_holds


def with_a_private_disk(folder):
    """A command prefix that gives `folder` other contents, or None where namespaces are not allowed."""
    script = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    (folder / "private").mkdir()
    (port,) = free_ports(1)
    nodes = []
    try:
        for node, prefix in enumerate([[], with_a_private_disk(folder / "private") or []]):
            command = [*prefix, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            command += ["-m", "tests.faults.node_job", folder / "shared", folder / "private"]
            environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            nodes.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment))
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()  # torchrun passes this on to its rank
            node.wait()
    return folder


def on_each_node(folder, case):
    return [json.loads((folder / f"node-{node}.json").read_text())[case] for node in (0, 1)]


def test_two_nodes_save_and_load(folder):
    assert_holds(folder / "shared/good", 1)


@pytest.mark.parametrize("argument", ["path", "step"])
def test_nodes_that_disagree_commit_nothing(folder, argument):
    for message in on_each_node(folder, f"{argument}s"):
        assert f"every rank must pass the same {argument}" in message
    assert os.listdir(folder / "shared") == ["good"]


def test_nodes_that_do_not_share_the_path_commit_nothing(folder):
    if not with_a_private_disk(folder / "private"):
        pytest.skip("needs `unshare` and the right to make a mount namespace")
    for message in on_each_node(folder, "unshared"):
        assert "not every rank or worker sees the same file system" in message
    assert on_each_node(folder, "left on the private disk") == [[], []]
