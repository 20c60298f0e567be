"""Streams, events and pinned memory for the fake device, in place of `deltastore.devices.runtime`.

A copy that does not block leaves junk in its target until the host waits for its stream. Two
streams that use the same memory with no wait in between, one of them writing, are a race.
"""

import contextlib
import sys
import threading

import torch

from deltastore.devices import runtime

waits = []
"""The name of each operation so far that made the main thread wait."""
races = []
free_memory = [1 << 40]

_streams, _pinned, _lock = [], [], threading.RLock()


class Stream:
    def __init__(self):
        self.copies, self.behind, self.memory = [], [], {}
        self.queued = self.done = 0
        _streams.append(self)

    def finish(self):
        with _lock:
            while self.behind:
                self.behind.pop().finish()
            for target, source in self.copies:
                target.copy_(source)
            self.copies, self.memory, self.done = [], {}, self.queued

    def copy_later(self, target, source):
        self.copies.append((target, source.clone()))
        target.fill_(True if target.dtype == torch.bool else 99)


class Event:
    def __init__(self, _device):
        self._stream = current()
        self._position = self._stream.queued

    def query(self):
        return self._stream.done >= self._position

    def synchronize(self):
        wait("event", [self._stream])


_current = dict.fromkeys([False, True], Stream())


def _in_background():
    """Any other thread, such as autograd's, counts as the main one."""
    return threading.current_thread().name.startswith("deltastore")


def current():
    return _current[_in_background()]


@contextlib.contextmanager
def on_new_stream(_device=None):
    before, _current[_in_background()] = current(), Stream()
    try:
        yield
    finally:
        _current[_in_background()] = before


def wait(name, streams):
    if not _in_background():
        waits.append(name)
    for stream in list(streams):
        stream.finish()


def note_use(name, tensor, *, writes):
    storage, own = tensor.untyped_storage(), current()
    address = storage.data_ptr()
    with _lock:
        own.queued += 1
        for stream in _streams if storage.nbytes() else ():
            used = stream is not own and stream not in own.behind and stream.memory.get(address)
            if used and (writes or used[1]):
                races.append(name)
        own.memory[address] = (storage, writes or own.memory.get(address, (None, False))[1])


def is_pinned(tensor):
    return any(0 <= tensor.data_ptr() - each.data_ptr() < len(each) for each in _pinned)


def _pinned_bytes(size):
    _pinned.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
    return _pinned[-1]


def install():
    doubles = {
        "wait_for_device": lambda _: wait("device", _streams),
        "record_event": Event,
        "queue_behind": lambda stream, _: current().behind.append(stream),
        "pinned_bytes": _pinned_bytes,
        "free_bytes": lambda _: free_memory[0],
        "on_side_stream": on_new_stream,
    }
    for name, double in doubles.items():
        real = getattr(runtime, name)
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("deltastore") and vars(module).get(name) is real:
                setattr(module, name, double)
