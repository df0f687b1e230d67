"""Seconds and peak memory of a call. It needs glibc."""

import ctypes
import gc
import threading
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import psutil


class Measured(NamedTuple):
    """`mib` is the greatest rise in the process's resident memory."""

    seconds: float
    mib: float
    value: Any

    @property
    def memory(self):
        return f"{self.mib:,.0f}"


def measure(call, patience=2.0):
    """The median of up to nine calls, as many as start within `patience` seconds."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(
        0
    )  # or memory that earlier calls freed would hide the rise
    process, done = psutil.Process(), threading.Event()
    resident, times = [process.memory_info().rss], []

    def watch():
        while not done.wait(0.05):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        while not times or (sum(times) < patience and len(times) < 9):
            value, start = None, perf_counter()
            value = call()
            times.append(perf_counter() - start)
            resident.append(process.memory_info().rss)
    finally:
        done.set()
    return Measured(median(times), (max(resident) - resident[0]) / 2**20, value)


def benchmarked(benchmark, call, rounds=1):
    """`measure`, with the calls made through pytest-benchmark."""
    found = measure(lambda: benchmark.pedantic(call, rounds=rounds), patience=0)
    return found._replace(seconds=benchmark.stats["median"])
