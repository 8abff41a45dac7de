"""Process-wide settings, which only a command may change."""

import atexit
import ctypes
import gc
import platform

import jax
import platformdirs


def use_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache, unless its directory is already configured.

    A multi-host run gets none. Only process 0 writes the cache, so without a shared home it alone
    would skip compiling, while the other processes wait for its shard of the GPU autotuning.
    """
    is_multi_host = jax.distributed.is_initialized() and jax.process_count() > 1
    if jax.config.jax_compilation_cache_dir is None and not is_multi_host:
        cache_directory = platformdirs.user_cache_path("awr-jax") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def skip_final_garbage_collection() -> None:
    """Saves a quarter of a second at exit, in which Python would traverse JAX's caches."""
    atexit.register(gc.freeze)


def reuse_freed_memory() -> None:
    """Makes glibc keep freed blocks in one heap, which trades memory for fewer page faults.

    By default glibc unmaps large blocks, so every step on a CPU faults its buffers in again. This
    must be called before JAX's back end starts its threads.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
