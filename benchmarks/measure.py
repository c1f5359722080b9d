"""Runs a contender in a process of its own, and measures that process's whole tree."""

import gc
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress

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
        """An untimed epoch: its keys, some of its values, and the memory that it added."""
        idle = peak = tree_memory(self._pid)
        running = self._process.submit(_collect)
        while not wait([running], 0.1).done:
            peak = max(peak, tree_memory(self._pid))
        return *running.result(), peak - idle

    def time(self):
        return self._process.submit(_time).result()

    def close(self):
        self._process.shutdown()


def _prepare(name, *arguments):
    global _epoch
    from contenders import CONTENDERS

    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)  # as in a trainer's own process
    _epoch = CONTENDERS[name](*arguments)
    return os.getpid()


def _collect():
    import torch

    keys, pixels = [], {}
    for batch_keys, values in _epoch():
        keys += batch_keys
        if isinstance(values, torch.Tensor) and values.ndim == 5 and values.shape[2] == 3:
            for key, value in zip(batch_keys, values, strict=True):
                if key.startswith("0-0-"):
                    some = value[..., ::5, ::5].cpu()
                    some = (some.float() + 1) * 127.5 if some.is_floating_point() else some.float()
                    pixels[key] = some.numpy()
    return keys, pixels


def _tree_cpu():
    own = psutil.Process()
    return sum(sum(p.cpu_times()[:4]) for p in [own, *own.children(recursive=True)])


def _time():
    gc.collect()
    cpu, began, first, samples = _tree_cpu(), time.perf_counter(), None, 0
    for keys, _ in _epoch():
        last = time.perf_counter() - began  # so that shutting down is not counted
        first = first or last
        samples += len(keys)
    return {
        "samples_per_second": samples / last,
        "cpu_seconds_per_sample": (_tree_cpu() - cpu) / samples,
        "first_batch_seconds": first,
    }
