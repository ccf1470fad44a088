"""Run a script under torchrun on this machine."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def torchrun(
    ranks: int, script: str, *arguments: object, killed: bool = False, python: str = sys.executable
) -> str:
    """Returns what the ranks printed. TorchRec's own chatter is shown only if the job fails.

    With `killed`, the job is expected to end by a rank's SIGKILL.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", str(Path(__file__).with_name(script))]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | dict(os.environ)
    job = subprocess.run([*command, *map(str, arguments)], env=environment, capture_output=True, text=True)
    as_expected = "SIGKILL" in job.stderr if killed else job.returncode == 0
    if not as_expected:
        sys.exit(f"{job.stdout}{job.stderr}\n{script} failed on {ranks} ranks")
    return job.stdout
