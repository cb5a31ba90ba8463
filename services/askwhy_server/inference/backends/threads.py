"""Keeps torch's OpenMP thread pools from competing for the cores.

GNU OpenMP creates a pool for every thread that has run torch. With more workers than cores
they all sleep between operations instead of spinning, and a small network takes twice as long.
"""

import ctypes
import os
from contextlib import suppress

_OMP_PAUSE_SOFT = 1


def release_openmp_threads() -> None:
    """Stop the calling thread's OpenMP pool, if any. Its next operation starts a new one."""
    with suppress(OSError, AttributeError):  # This torch has another OpenMP, or is not loaded.
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)
