"""Runs a contender in a process of its own, and measures that process's whole tree."""

import gc
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress

import numpy as np
import psutil

_epoch = None


def tree_memory(pid):
    """Proportional set size, so that pages shared between processes count once."""
    root, total = psutil.Process(pid), 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


class Contender:
    def __init__(self, name, work, files, workers):
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            self._pid = self._process.submit(_prepare, name, work, files, workers).result()
        except BaseException:
            self.close()
            raise

    def rehearse(self):
        """The first epoch: its keys, some pixels, the wait for a batch, and the memory added."""
        idle = peak = tree_memory(self._pid)
        running = self._process.submit(_collect)
        while not wait([running], 0.1).done:
            peak = max(peak, tree_memory(self._pid))
        return *running.result(), peak - idle

    def time(self):
        return self._process.submit(_time).result()

    def close(self):
        self._process.submit(_release)
        self._process.shutdown()


def _prepare(name, *arguments):
    global _epoch
    from contenders import CONTENDERS

    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)  # as in a trainer's own process
    _epoch = CONTENDERS[name](*arguments)
    return os.getpid()


def _release():
    global _epoch
    _epoch = None
    gc.collect()


def _collect():
    keys, pixels, began, first = [], {}, time.perf_counter(), None
    for batch_keys, values in _epoch():
        first = first or time.perf_counter() - began
        keys += batch_keys
        if isinstance(values, list) or getattr(values, "ndim", 0) == 5:  # bounds give no samples
            pairs = zip(batch_keys, values, strict=True)
            pixels |= {key: _levels(value) for key, value in pairs if key.startswith("0-0-")}
    return keys, pixels, first


def _levels(value):
    """A part of a sample, on a scale of 0 to 255."""
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)[::500].astype(np.float32)
    some = value[..., ::5, ::5].cpu()
    return ((some.float() + 1) * 127.5 if some.is_floating_point() else some.float()).numpy()


def _tree_cpu():
    own = psutil.Process()
    return sum(sum(p.cpu_times()[:4]) for p in [own, *own.children(recursive=True)])


def _time():
    import torch

    gc.collect()
    cpu, began = _tree_cpu(), time.perf_counter()
    samples = sum(len(keys) for keys, _ in _epoch())
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return {
        "samples_per_second": samples / (time.perf_counter() - began),
        "cpu_seconds_per_sample": (_tree_cpu() - cpu) / samples,
    }
