"""An accelerator named `sim`, with no hardware. Importing this registers it for the life of the process.

Its tensors are ordinary tensors over host memory, and torch's CPU kernels do the arithmetic. It simulates
order: a kernel that changes a tensor runs only once something waits for its stream. So where a GPU would
have a race, this has a wrong value every time.
"""

import contextlib
import threading
import time
import weakref
from collections import Counter, deque
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
HOST = torch.device("cpu")
counts = Counter()
"""Waits, copies, bytes and allocations, since a test last cleared it."""
pinned = {}
"""The size of each pinned range of host memory, by its address."""
_running = threading.RLock()


class Stream:
    everyone = []  # noqa: RUF012

    def __init__(self, device=None):
        self._kernels = deque()
        Stream.everyone.append(self)

    def launch(self, kernel):
        self._kernels.append(kernel)

    def drain(self):
        with _running, torch.inference_mode():
            while self._kernels:
                self._kernels.popleft()()

    def synchronize(self):
        counts["stream waits"] += 1
        self.drain()

    def query(self):
        return not self._kernels


class _Thread(threading.local):
    stream = Stream()


_thread = _Thread()


class Backend(ModuleType):
    """What `torch.get_device_module` returns: the part of `torch.cuda` that torch and embzarr use."""

    def __init__(self):
        super().__init__("sim")
        self.generator = torch.Generator()
        self.Stream, self.device = Stream, lambda _: contextlib.nullcontext()
        self.is_available = self.is_initialized = lambda: True
        self.device_count, self.current_device, self.set_device = lambda: 1, lambda: 0, lambda _: None
        self._is_in_bad_fork, self.manual_seed_all = lambda: False, self.generator.manual_seed
        self.get_rng_state = lambda device=None: self.generator.get_state()
        self.set_rng_state = lambda state, device=None: self.generator.set_state(state)
        self.stream, self.synchronize, self.cudart = _on_stream, _synchronize, lambda: _RUNTIME


@contextlib.contextmanager
def _on_stream(stream):
    outer, _thread.stream = _thread.stream, stream
    try:
        yield
    finally:
        _thread.stream = outer


def _synchronize(device=None):
    counts["device waits"] += 1
    for stream in list(Stream.everyone):
        stream.drain()


def _pin(address, size, flags=0):
    pinned[address] = size
    counts["pinnings"] += 1
    counts["most pinned bytes"] = max(counts["most pinned bytes"], sum(list(pinned.values())))
    return 0


_RUNTIME = SimpleNamespace(cudaHostRegister=_pin, cudaHostUnregister=pinned.pop)
backend = Backend()
_setup_privateuseone_for_python_backend("sim", backend)
DEVICE = torch.device("sim", 0)


@contextlib.contextmanager
def without_streams():
    """Cut the backend down to what `torch.mps` has."""
    before = dict(vars(backend))
    for name in ("Stream", "stream", "device", "cudart"):
        delattr(backend, name)
    backend.synchronize = lambda: _synchronize()
    try:
        yield
    finally:
        vars(backend).update(before)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def _point(tensor, storage, offset, shape, strides=()):
    on_host = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    aten.set_.source_Storage_storage_offset.redispatch(on_host, tensor, storage, offset, shape, strides)
    return tensor


def _seen_from(device, value):
    """A tensor's very memory, as a tensor of that device."""
    if isinstance(value, torch.device):
        return device
    if not isinstance(value, torch.Tensor) or value.device == device:
        return value
    memory = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.keeps_alive = memory
    if device == HOST:
        shell = _torch_empty(0, dtype=value.dtype, device=HOST)
    else:
        shell = torch._C._acc.create_empty_tensor((0,), value.dtype)
    return _point(shell, storage, value.storage_offset(), value.shape, value.stride())


def _all_seen_from(device, values):
    return tree_map(lambda value: _seen_from(device, value), values)


_implementations = torch.library.Library("aten", "IMPL")
_implementations.impl("set_.source_Storage_storage_offset", _point, "PrivateUse1")


def _implements(name):
    return lambda function: _implementations.impl(name, function, "PrivateUse1") or function


@_implements("empty_strided")
def _allocate(shape, strides, dtype=None, **_):
    fresh = torch.empty_strided(shape, strides, dtype=dtype, device=HOST)
    fresh.untyped_storage().fill_(0xAB)  # so that a value that was never written shows
    counts["largest allocation"] = max(counts["largest allocation"], fresh.nbytes)
    return _seen_from(DEVICE, fresh)


@_implements("empty.memory_format")
def _allocate_dense(shape, dtype=None, memory_format=None, **_):
    outline = _torch_empty(shape, device="meta", memory_format=memory_format or torch.contiguous_format)
    return _allocate(shape, outline.stride(), dtype)


@_implements("resize_")
def _resize(tensor, shape, memory_format=None):
    if list(shape) != list(tensor.shape):
        _point(tensor, _allocate_dense(shape, tensor.dtype).untyped_storage(), 0, shape)
    return tensor


@_implements("_copy_from")
def _copy(source, target, non_blocking=False):
    """As on CUDA, only pinned memory lets a copy to the host return early."""
    values, into = _all_seen_from(HOST, (source, target))
    if not _is_ours(target):
        counts.update({"copies to host": 1, "bytes to host": source.nbytes})
        is_pinned = any(0 <= target.data_ptr() - start < size for start, size in list(pinned.items()))
        _thread.stream.launch(lambda: into.copy_(values))
        if not (non_blocking and is_pinned):
            _thread.stream.synchronize()
    elif _is_ours(source):
        _thread.stream.launch(lambda: into.copy_(values))
    else:
        sent = values.clone()
        if not non_blocking:
            _thread.stream.synchronize()
        _thread.stream.launch(lambda: into.copy_(sent))
        if not non_blocking and target.is_contiguous() and target.dtype == source.dtype:
            _thread.stream.drain()  # otherwise a kernel, which does not block, puts the values in place
    return target


def _rewrite_whole(target, *arguments):
    """CUDA's deterministic `index_put_` on a strided tensor: it changes a copy, and writes all of it back."""
    _thread.stream.drain()
    changed = aten.index_put_(target.clone(), *arguments)
    time.sleep(0.05)  # long enough for any other thread to do the same
    _thread.stream.launch(lambda: target.copy_(changed))


def _run(operator, *arguments, **options):
    if operator.is_view:
        return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments, **options)
    schema = operator._schema
    named = dict(zip([each.name for each in schema.arguments], arguments, strict=False)) | options
    for value in tree_leaves([value for name, value in named.items() if name != "indices"]):
        if isinstance(value, torch.Tensor) and value.dim() and not _is_ours(value):
            raise RuntimeError(f"{operator} was given tensors on both {DEVICE} and {value.device}")
    if "generator" in [each.name for each in schema.arguments] and not options.get("generator"):
        options["generator"] = backend.generator
    outputs = [named[each.name] for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    host_arguments, host_options = _all_seen_from(HOST, (arguments, options))

    is_sized = all(each.numel() for each in tree_leaves(outputs))
    if (
        "index_put" in schema.name
        and torch.are_deterministic_algorithms_enabled()
        and not arguments[0].is_contiguous()
    ):
        _rewrite_whole(*host_arguments[:3])
    elif outputs and is_sized and len(schema.returns) <= len(outputs):
        _thread.stream.launch(lambda: operator(*host_arguments, **host_options))
    else:  # only the kernel knows the shape of its result, so its stream has to get there now
        _thread.stream.drain()
        if "out" not in options:
            return _all_seen_from(DEVICE, operator(*host_arguments, **host_options))
        host_options["out"] = _torch_empty(0, dtype=options["out"].dtype, device=HOST)
        made = _seen_from(DEVICE, operator(*host_arguments, **host_options))
        _point(options["out"], made.untyped_storage(), 0, made.shape, made.stride())
    return None if not schema.returns else outputs[0] if len(outputs) == 1 else tuple(outputs)


_everything_else = torch.library.Library("_", "IMPL")
_everything_else.fallback(_run, "PrivateUse1")


def _empty(*shape, pin_memory=False, **options):
    """torch lets only C++ supply an allocator of pinned memory."""
    tensor = _torch_empty(*shape, **options)
    if pin_memory and tensor.nbytes:
        _pin(tensor.data_ptr(), tensor.nbytes)
        weakref.finalize(tensor.untyped_storage(), pinned.pop, tensor.data_ptr(), None)
    return tensor


_device_constructors()  # so that torch knows the real function as one that a default device applies to
_torch_empty, torch.empty = torch.empty, _empty
