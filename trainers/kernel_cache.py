"""Bounds the memory that oneDNN's compiled kernels take."""

import os

_KERNELS_KEPT = "128"


def limit_kernel_cache() -> None:
    """oneDNN compiles a kernel for each shape of product, and by default keeps 1,024 in each of two caches.

    Captions give new shapes at almost every step, so a run would grow by about a gigabyte. The limits are read at the
    first product, and a user's own win.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, _KERNELS_KEPT)
