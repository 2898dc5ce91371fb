"""The engine's state that outlives a request: the open devices and the component cache."""

import gc
from collections.abc import Callable

from sdcli.engine.component_cache import ComponentCache
from sdcli.planning.hardware_probe import Device
from sdcli.runtime import device_backends
from sdcli.runtime.device_backends import DeviceBackend
from sdcli.runtime.heap import keep_heap


class RuntimeContext:
    def __init__(
        self, driver: Callable[[Device], DeviceBackend] | None = None, max_cache_bytes: int | None = 0
    ) -> None:
        """`driver` replaces torch's devices, as in a simulation. `max_cache_bytes` is passed to `ComponentCache`."""
        keep_heap()
        self.open_backend = driver or device_backends.open_device
        self.component_cache = ComponentCache(max_cache_bytes)
        self.backends: dict[str, DeviceBackend] = {}  # by device name

    def get_backend(self, device: Device) -> DeviceBackend:
        """Return the backend of `device`, which is opened on first use."""
        if device.name not in self.backends:
            self.backends[device.name] = self.open_backend(device)
        return self.backends[device.name]

    def free_unused_memory(self) -> None:
        """Return the memory of closed components to the system. No weights may be streaming."""
        gc.collect()
        for backend in self.backends.values():
            backend.release_memory()

    def prepare_next_request(self) -> None:
        """Evict the components whose files have changed, and restart the measurement of memory peaks."""
        if self.component_cache.evict_stale():
            self.free_unused_memory()
        for backend in (DeviceBackend(), *self.backends.values()):
            backend.reset_peak_bytes()

    def clear_cache(self) -> None:
        if self.component_cache.evict_all():
            self.free_unused_memory()
