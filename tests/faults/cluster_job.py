"""What the processes of test_cluster.py run: python -m tests.faults.cluster_job JOB FOLDER ...

torch's "fake" backend stands in for an NCCL group that came up.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

from embzarr import CheckpointError
from embzarr.torch import CheckpointManager, save

RESTARTS = 2
ADDRESSES = ("10.213.0.1", "10.213.0.2")
NETWORK_SETTINGS = {
    "no setting": {},
    "NCCL's setting": {"NCCL_SOCKET_IFNAME": "vet"},
    "a wrong setting": {"GLOO_SOCKET_IFNAME": "lo"},
}


def join(store, rank):
    dist.init_process_group("fake", store=dist.PrefixStore("default_pg", store), rank=rank, world_size=2)
    torch.manual_seed(0)
    return torch.nn.Embedding(2, 2)


def restarted(folder):
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store, rank, _ = next(dist.rendezvous("env://"))
    manager = CheckpointManager(folder, join(store, rank), background=False, timeout=60)
    time.sleep(rank == attempt % 2)  # the early rank finds only the dead workers' keys
    manager.save(manager.restore().step + 1)
    os._exit(attempt < RESTARTS)


def two_hosts(folder, rank="0"):
    """Rank 0 starts in a network namespace of its own, and links it to another for rank 1."""
    rank = int(rank)
    if rank == 0:
        command = ["unshare", "--net", sys.executable, "-m", __spec__.name, "two_hosts", folder, "1"]
        other = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        other.stdout.readline()
        ip(f"link add veth0 type veth peer name veth1 netns {other.pid}")
        other.stdin.close()
    else:
        print("in its namespace", flush=True)
        sys.stdin.read()
    ip("link set lo up", f"addr add {ADDRESSES[rank]}/30 dev veth{rank}", f"link set veth{rank} up")
    model, outcomes = join(dist.TCPStore(ADDRESSES[0], 29500, 2, is_master=rank == 0), rank), {}
    for number, (case, settings) in enumerate(NETWORK_SETTINGS.items()):
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        os.environ.update(settings)
        try:
            save(f"{folder}/{number}", model, timeout=30 + number)  # each timeout has its own connection
            outcomes[case] = "saved"
        except CheckpointError as error:
            outcomes[case] = str(error)
    Path(folder, f"rank-{rank}.json").write_text(json.dumps(outcomes))
    # The link, and with it rank 0's own address, goes when rank 1's namespace does.
    while not Path(folder, "rank-0.json").exists():
        time.sleep(0.05)
    os._exit(other.wait() if rank == 0 else 0)


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
