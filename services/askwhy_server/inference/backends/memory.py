"""Tunes glibc's allocator, memory-mapped files and the garbage collector."""

import ctypes
import gc
import mmap
import os.path
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

# The parameters of mallopt(3).
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_RETAINED_BYTES = 2**30
# A thread's heaps have this size, and an empty one is unmapped unless the pad covers it.
_HEAP_BYTES = 64 * 2**20
_MAX_HEAP_ALLOCATION_BYTES = 32 * 2**20


def retain_freed_memory() -> None:
    """Stop glibc from returning up to 1 GiB of freed memory to the operating system.

    A pass frees all its activations at once, and faulting their pages in again can take as long as
    the next pass's arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, _RETAINED_BYTES)
        mallopt(_TOP_PAD, _HEAP_BYTES)
        mallopt(_MMAP_THRESHOLD, _MAX_HEAP_ALLOCATION_BYTES)


def find_clean_file_mappings() -> list[range]:
    """The address ranges of private file mappings, as safetensors makes, with no dirty page."""
    if sys.platform != "linux":
        return []
    return [
        range(*(int(end, 16) for end in mapping.addr.split("-")))
        for mapping in psutil.Process().memory_maps(grouped=False)
        if mapping.perms == "rw-p" and not mapping.anonymous and not mapping.swap
        # A heap of huge pages counts as no anonymous memory, and is named like a deleted file.
        if mapping.path.startswith("/") and os.path.isfile(mapping.path)  # noqa: PTH113
    ]


def release_pages(mapping: range) -> None:
    """Evict the pages of a clean file mapping. A later read loads them from the file again."""
    start, size = ctypes.c_void_p(mapping.start), ctypes.c_size_t(len(mapping))
    ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable collection in the block: each would scan the many objects that imports create."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
