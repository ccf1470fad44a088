"""Open a gloo connection of our own between the ranks of a process group, through that group's store."""

import ipaddress
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from embzarr.errors import CheckpointError

_LONGEST_PAUSE = 0.2
_GLOO: Any = getattr(dist, "ProcessGroupGloo", None)  # one process needs none


def connect(group_store: Any, rank: int, size: int, timeout: float) -> Any:
    """Returns a `ProcessGroupGloo`. Raises TimeoutError if a rank does not come."""
    deadline = time.monotonic() + timeout
    store = dist.PrefixStore("embzarr", group_store)
    address = _address_towards(_host_of(group_store))
    if rank == 0:
        meeting = _host_meeting(store, size, address, deadline)
    else:
        meeting = _join_meeting(store, rank, address, deadline)
    if not address:  # the store is on this host, or is a file, so aim at another rank
        address = _address_towards(meeting.get("open").decode())
    return _open_gloo(meeting, rank, size, address, timeout)


def _host_meeting(store: Any, size: int, address: str, deadline: float) -> Any:
    """The store outlives the workers that torchrun restarts, so each connection needs keys never used."""
    name = secrets.token_hex(8)
    meeting = dist.PrefixStore(name, store)
    store.set("meeting", name)
    arrivals = [f"arrived/{rank}" for rank in range(1, size)]
    _wait_until(lambda: meeting.check(arrivals), deadline)
    addresses = (meeting.get(key).decode() for key in arrivals)
    meeting.set("open", address or next(filter(None, addresses), ""))
    return meeting


def _join_meeting(store: Any, rank: int, address: str, deadline: float) -> Any:
    """A meeting opens only after all have arrived, so one that was open before we came is a dead one."""
    seen: set[str] = set()
    joined: list[Any] = []

    def is_open() -> bool:
        if joined and joined[-1].check(["open"]):
            return True
        if store.check(["meeting"]) and (name := store.get("meeting").decode()) not in seen:
            seen.add(name)
            meeting = dist.PrefixStore(name, store)
            if not meeting.check(["open"]):
                meeting.set(f"arrived/{rank}", address)
                joined.append(meeting)
        return False

    try:
        _wait_until(is_open, deadline)
    except BaseException:
        if joined:
            with suppress(RuntimeError):
                joined[-1].delete_key(f"arrived/{rank}")
        raise
    return joined[-1]


def _wait_until(is_done: Callable[[], bool], deadline: float) -> None:
    """Polls, since a store's own wait ignores Ctrl-C and keeps other threads from using the store."""
    start = time.monotonic()
    while not is_done():
        if (now := time.monotonic()) > deadline:
            raise TimeoutError("it did not come to connect")
        time.sleep(min(_LONGEST_PAUSE, 0.001 + (now - start) / 10))


def _host_of(store: Any) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else ""


def _address_towards(host: str) -> str:
    """Our address on the route to a host, or "" if there is none but loopback."""
    if not host:
        return ""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # only looks up the route, and sends nothing
                address: str = probe.getsockname()[0]
                return "" if ipaddress.ip_address(address).is_loopback else address
    return ""


def _device(address: str) -> tuple[Any, str]:
    """Left alone, gloo takes the host name's address, which on many clusters is loopback."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return _GLOO.create_device(interface=names.split(",")[0]), f"GLOO_SOCKET_IFNAME={names}"
    for name in _nccl_interfaces():
        with suppress(RuntimeError):  # it has no address
            return _GLOO.create_device(interface=name), f"the interface {name}, from NCCL_SOCKET_IFNAME"
    if address:
        return _GLOO.create_device(hostname=address), f"the address {address}"
    return _GLOO.create_default_device(), f"the address of the host name {socket.gethostname()}"


def _nccl_interfaces() -> list[str]:
    """The setting lists prefixes, or whole names after "=". One that starts with "^" chooses none."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if not setting or setting.startswith("^"):
        return []
    names = [name for _, name in socket.if_nameindex()]
    if setting.startswith("="):
        return [name for name in setting[1:].split(",") if name in names]
    return [name for prefix in setting.split(",") for name in names if prefix and name.startswith(prefix)]


def _open_gloo(meeting: Any, rank: int, size: int, address: str, timeout: float) -> Any:
    """On a thread, since a rank that waits to be dialled would never hear that the other's dial failed."""
    opened = []

    def open_or_report() -> None:
        used = "no usable interface"
        try:
            options = _GLOO._Options()
            device, used = _device(address)
            options._devices = [device]
            options._threads = 1
            options._timeout = timedelta(seconds=timeout)
            opened.append(_GLOO(meeting, rank, size, options))
        except Exception as error:
            with suppress(RuntimeError):
                meeting.compare_set("failure", "", f"rank {rank}, with {used}: {str(error).strip()[:300]}")

    thread = threading.Thread(target=open_or_report, name="embzarr-connect", daemon=True)
    thread.start()
    while thread.is_alive() and not meeting.check(["failure"]):
        thread.join(_LONGEST_PAUSE)
    if opened:
        return opened[0]
    raise CheckpointError(
        "every rank made this call, but they cannot connect to each other over TCP. On each host, set "
        "GLOO_SOCKET_IFNAME to a network interface that the other hosts can reach "
        f"({meeting.get('failure').decode()})"
    )
