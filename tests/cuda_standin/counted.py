"""A device that finishes nothing until the host waits for it, so that every wait can be counted.

Results of passes are pending, and so is whatever is computed from them. Reading a pending tensor on
the host is a wait, and so is waiting for an event behind a pending pass.
"""

import time
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tests.cuda_standin.graphs import is_capturing, reads_on_host, tensors_in


class Mark(NamedTuple):
    passes: int
    time: float


class CountedDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.replays = self.waits = 0
        self._launched = self._finished = 0

    def replaying(self):
        self.replays += 1

    def wrote(self, tensors):
        self._launched += 1
        _stamp(tensors, self._launched)

    def mark(self):
        return Mark(self._launched, time.monotonic())

    def has_reached(self, mark):
        return mark.passes <= self._finished

    def wait_for(self, mark):
        self.waits += 1
        self._finished = mark.passes

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if is_capturing():
            return result
        inputs = tensors_in(args, kwargs)
        latest = max((getattr(t.untyped_storage(), "after_pass", 0) for t in inputs), default=0)
        if latest <= self._finished:
            return result
        if reads_on_host(func, args):
            self.wait_for(self.mark())
        elif func is torch.Tensor.__setitem__:
            _stamp(inputs[:1], latest)
        else:
            if kwargs.get("non_blocking") and func is torch.Tensor.to:
                result = result.clone()  # a copy between host and device is never the same memory
            _stamp(tensors_in(result), latest)
        return result


def _stamp(tensors, after_pass):
    for tensor in tensors:
        tensor.untyped_storage().after_pass = after_pass
