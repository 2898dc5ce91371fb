"""Settings that apply to the whole process. Each is either applied once or restored after a request.

Importing this module does not import torch.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_is_gc_frozen = False


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Disable garbage collection while torch is imported, and then exclude all live objects from later collections.

    Only the first call has an effect: a later one would make the cyclic garbage of earlier requests permanent.
    """
    global _is_gc_frozen
    if _is_gc_frozen:
        yield
        return
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        _is_gc_frozen = True
        if was_enabled:
            gc.enable()


@contextmanager
def override_thread_count(thread_count: int | None) -> Iterator[None]:
    """Set torch's intra-op thread count for the duration of the context. None or 0 keeps the current count."""
    import torch

    if not thread_count:
        yield
        return
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def disable_tf32() -> None:
    """Keep f32 convolutions at full precision, the only reason to use f32 on a GPU. No request re-enables TF32."""
    import torch

    torch.backends.cudnn.allow_tf32 = False
