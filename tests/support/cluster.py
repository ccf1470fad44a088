"""A real Dask cluster on loopback."""

from contextlib import contextmanager

import dask
from distributed import Client, LocalCluster


@contextmanager
def cluster():
    """Two workers, which see the environment as it is now."""
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "memory_limit": 0}
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        LocalCluster(dashboard_address="127.0.0.1:0", silence_logs=50, **options) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client
