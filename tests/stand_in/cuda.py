"""A stand-in for torch.cuda, as strict as CUDA about what lies where and about who waits.

A tensor "on the GPU" lies in host memory whose storage is marked. Mixing devices is an error, and
so is reading a download before its event. Whatever would make the host wait for the stream is
noted in `waits`. A graph replays the very calls that it captured, on the same tensors.
"""

import gc
import traceback
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

CUDA = torch.device("cuda", 0)
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
SIZED_BY_VALUES = {"nonzero", "masked_select", "unique", "bincount"}
DESCRIPTIONS = {"__get__", "__len__", "dim", "size", "stride", "numel", "data_ptr", "is_contiguous"}


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def place(tensor):
    """gpu, pinned or host."""
    return "host" if tensor.is_mkldnn else getattr(tensor.untyped_storage(), "place", "host")


def put(tensor, where):
    tensor.untyped_storage().place = where
    return tensor


class StandInCuda(TorchFunctionMode):
    """Without `computes`, the GPU's tensors have shapes alone, and every download is zeros."""

    def __init__(self, capability=(9, 0), processors=2, memory=8 << 30, computes=True):
        super().__init__()
        self.capability, self.processors, self.memory = capability, processors, memory
        self.backing = "cpu" if computes else "meta"
        self.waits, self.replays = [], 0
        self.broken = False  # As after an illegal address: every call fails.
        self._issued = self._finished = 0  # Downloads.
        self._captured = None

    @contextmanager
    def installed(self):
        major, minor = self.capability
        properties = {"name": "stand-in", "major": major, "minor": minor}
        properties |= {"multi_processor_count": self.processors, "total_memory": self.memory}
        functions = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "set_device": lambda index: None,
            "empty_cache": lambda: None,
            "get_device_capability": lambda device=None: self.capability,
            "get_device_properties": lambda device: SimpleNamespace(**properties),
            "mem_get_info": lambda device=None: (self.memory, self.memory),
            "synchronize": lambda device=None: self._wait(),
            "graph_pool_handle": object,
            "CUDAGraph": SimpleNamespace,
            "graph": self._capture,
            "Event": self._event,
        }
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(torch.cuda, **functions))
            launcher = self._launcher(KernelInterface.__getitem__)
            stack.enter_context(patch.object(KernelInterface, "__getitem__", launcher))
            yield stack.enter_context(self)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        given = tensors(args, kwargs)
        on_gpu = [tensor for tensor in given if place(tensor) == "gpu"]
        if name in DESCRIPTIONS:
            answers = {"device": CUDA, "is_cuda": True} if on_gpu and name == "__get__" else {}
            return answers.get(name == "__get__" and function.__self__.__name__) or function(
                *args, **kwargs
            )
        if name == "pin_memory":
            assert not on_gpu, "only host memory can be pinned"
            return put(args[0].clone(), "pinned")
        if name in ("to", "cpu", "cuda"):
            return self._to(name, *args, **kwargs)
        if name == "copy_" and len(on_gpu) == 1:
            return self._copy(*args, **kwargs)

        pinned = kwargs.pop("pin_memory", False)
        if device := kwargs.get("device"):
            to_gpu = torch.device(device).type == "cuda"
            kwargs["device"] = self.backing if to_gpu else device
            if to_gpu and name in ("tensor", "as_tensor"):
                self._wait()
        else:
            to_gpu = bool(on_gpu)
        if not to_gpu:
            if name not in ("__getitem__", "__iter__", "unbind"):  # Views read nothing.
                self._check_arrived(given)
            result = function(*args, **kwargs)
            return put(result, "pinned") if pinned else result
        self._check_call(name, args, given)
        if name in READS and self.backing == "meta":
            return function(torch.zeros_like(args[0], device="cpu"))
        return self._run(function, args, kwargs)

    def _check_call(self, name, args, given):
        indices = tensors(args[1]) if name in ("__getitem__", "__setitem__") else []
        for tensor in given:
            if place(tensor) != "gpu" and tensor.dim():
                if not any(tensor is index for index in indices):
                    raise RuntimeError(f"{name}: expected all tensors to be on the same device")
                self._wait()  # The index is uploaded first.
        if name == "numpy":
            raise TypeError("can't convert a cuda tensor to numpy")
        fills = name == "__setitem__" and not tensors(args[2])
        if fills and any(index.dtype != torch.bool for index in indices):
            self._wait()  # The number is uploaded first.
        masks = any(index.dtype == torch.bool for index in indices) and not fills
        if name in READS or name in SIZED_BY_VALUES or masks:
            self._wait()

    def _run(self, function, args, kwargs):
        self._check_alive()
        result = function(*args, **kwargs)
        old = [tensor.untyped_storage() for tensor in tensors(args, kwargs)]
        is_new = [all(t.untyped_storage() is not s for s in old) for t in tensors(result)]
        for tensor in tensors(result):
            put(tensor, "gpu")

        def again():
            fresh = tensors(function(*args, **kwargs))
            for target, source, new in zip(tensors(result), fresh, is_new, strict=True):
                if new:
                    target.copy_(source)

        # What `empty` gives is whatever was there.
        computes = self.backing == "cpu" and "empty" not in function.__name__
        if self._captured is not None and computes:
            self._captured.append(again)
        return result

    def _to(self, name, tensor, *args, non_blocking=False, copy=False, **kwargs):
        options = [*args, *kwargs.values(), *([name] if name != "to" else [])]
        dtype = next((o for o in options if isinstance(o, torch.dtype)), tensor.dtype)
        devices = [torch.device(o) for o in options if isinstance(o, str | torch.device)]
        from_gpu = place(tensor) == "gpu"
        if not devices or (devices[0].type == "cuda") == from_gpu:
            if from_gpu:
                return self._run(torch.Tensor.to, (tensor, dtype), {"copy": copy})
            return tensor.to(dtype, copy=copy)
        target = torch.empty_like(tensor, dtype=dtype, device="cpu" if from_gpu else self.backing)
        put(target, ("pinned" if non_blocking else "host") if from_gpu else "gpu")
        return self._copy(target, tensor, non_blocking)

    def _copy(self, target, source, non_blocking=False):
        """Between the host and the GPU."""
        self._check_alive()
        assert self._captured is None, "a graph would replay this copy from or to freed memory"
        host = source if place(target) == "gpu" else target
        if not non_blocking or place(host) != "pinned":
            self._wait()
        elif host is target:
            self._issued += 1
            host.untyped_storage().arrives = self._issued
        return target.zero_() if source.is_meta else target.copy_(source)

    def _check_arrived(self, given):
        for tensor in given:
            if place(tensor) == "pinned":
                arrives = getattr(tensor.untyped_storage(), "arrives", 0)
                assert arrives <= self._finished, "the host reads a download before its event"

    def _check_alive(self):
        if self.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def _wait(self):
        self._check_alive()
        if self._captured is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self._finished = self._issued
        ours = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        self.waits.append(f"{ours[-1].filename}:{ours[-1].lineno}")

    def _event(self):
        def record():
            event.position = self._issued

        def synchronize():
            self._check_alive()
            self._finished = max(self._finished, event.position)

        return (event := SimpleNamespace(record=record, synchronize=synchronize))

    @contextmanager
    def _capture(self, graph, pool):
        assert not gc.isenabled(), "the collector could free a tensor during the capture"
        self._captured = calls = []
        try:
            yield
        finally:
            self._captured = None

        def replay():
            self._check_alive()
            self.replays += 1
            with torch._C.DisableTorchFunction():
                for call in calls:
                    call()

        graph.replay = replay

    def _launcher(self, original):
        def with_grid(kernel, grid):
            def launch(*args, **kwargs):
                self._check_alive()
                with torch._C.DisableTorchFunction():
                    if any(place(tensor) != "gpu" for tensor in tensors(args, kwargs)):
                        raise ValueError("a pointer cannot be accessed from Triton (cpu tensor?)")
                    if self._captured is not None:
                        self._captured.append(lambda: original(kernel, grid)(*args, **kwargs))
                    return original(kernel, grid)(*args, **kwargs)

            return launch

        return with_grid
