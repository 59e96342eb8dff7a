"""A simulated accelerator. Its memory is the CPU's, but its work is done late, and in any order allowed."""

import ctypes
import hashlib
import random
import threading
from collections import Counter

import numpy as np
import torch

from kvgraft_worker.engines.torch.device_writer import DeviceWriter
from kvgraft_worker.engines.transformers import engine

RUBBISH = 0x7F
"""Huge numbers or NaNs, in every kind of float."""


class _Work:
    def __init__(self, device, do, after):
        self._device, self._do, self.after, self.done = device, do, list(after), False

    def is_done(self):
        self._device.work_a_little()
        return self.done

    def wait(self):
        self._device.counts["host waits"] += threading.current_thread() is threading.main_thread()
        self.force()

    def force(self):
        with self._device.lock:
            if not self.done:
                self._device.work_a_little()
                for earlier in self._device.chance.sample(self.after, len(self.after)):
                    earlier.force()
                self.run()

    def run(self):
        if not self.done:
            with torch.inference_mode():  # Whatever mode the work was given in.
                self._do()
            self._do, self.after, self.done = None, [], True
            self._device.pending.remove(self)


def _by_address(array):
    """As a device sees host memory: it keeps no array alive."""
    return np.ctypeslib.as_array(ctypes.cast(array.ctypes.data, ctypes.POINTER(ctypes.c_uint8)), array.shape)


class SimulatedDevice:
    pins = True

    def __init__(self, seed=0, free=1 << 30):
        self.chance, self.lock, self.free = random.Random(seed), threading.RLock(), free
        self.pending, self.counts, self.uploaded, self.failures = [], Counter(), [], 0
        self._pinned, self._fresh, self._marks = [], [], []

    def work_a_little(self):
        with self.lock:
            while self.chance.random() < 0.4:
                ready = [work for work in self.pending if all(earlier.done for earlier in work.after)]
                if ready:
                    self.chance.choice(ready).run()

    def _queue(self, kind, do, after):
        with self.lock:
            self.counts[kind] += 1
            self.pending.append(_Work(self, do, after))
            return self.pending[-1]

    def host_memory(self, size):
        self.counts["pinned"] += 1
        self._pinned.append(np.full(size, RUBBISH, np.uint8))
        return self._pinned[-1][:]

    def _require_pinned(self, array):
        assert any(0 <= array.ctypes.data - memory.ctypes.data < len(memory) for memory in self._pinned)

    def memory(self, size):
        if self.failures:
            self.failures -= 1
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total")
        self.counts["allocations"] += 1
        self._fresh.append(torch.full((size,), RUBBISH, dtype=torch.uint8))
        return self._fresh[-1]

    def free_memory(self):
        return self.free

    def upload(self, target, source, after):
        self._require_pinned(source)
        source = _by_address(source)

        def copy():
            self.uploaded.append(hashlib.sha256(source).hexdigest())
            target.copy_(torch.from_numpy(source))

        return self._queue("uploads", copy, after)

    def download(self, target, source, after):
        self._require_pinned(target)
        target = _by_address(target)
        return self._queue("downloads", lambda: torch.from_numpy(target).copy_(source), after)

    def run(self, work, after):
        return self._queue("splits", work, after)

    def mark_caller(self):
        """The caller's stream is late too: what it wrote to new memory gets there only with this event."""
        with self.lock:
            written, self._fresh = [(memory, memory.clone()) for memory in self._fresh], []
            for memory, _ in written:
                memory.fill_(RUBBISH)
            self._marks = [self._queue("marks", lambda: [m.copy_(late) for m, late in written], self._marks)]
            return self._marks[0]

    def make_caller_wait(self, events):
        for event in [*events, *self._marks]:
            event.force()
        self._fresh = []


def simulate(monkeypatch, seed=0, engine_class=engine.TransformersEngine, **options):
    """Makes workers take the route of an accelerator, through the device that is returned."""
    device, honest = SimulatedDevice(seed, **options), engine_class._forward

    def forward(*arguments):
        device.make_caller_wait([])  # The caller's stream runs in order.
        return honest(*arguments)

    monkeypatch.setattr(engine_class, "_forward", forward)
    monkeypatch.setattr(engine, "writer_for", lambda devices: DeviceWriter(dict.fromkeys(devices, device)))
    return device
