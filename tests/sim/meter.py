"""Accounting of the bytes of live tensors, by simulated device."""

import weakref
from collections import Counter

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST = "host"


def get_storage_id(tensor):
    return tensor.untyped_storage()._cdata


def list_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Meter(TorchDispatchMode):
    """Assigns each result to the device of its inputs. As on real devices, an operation may not mix devices."""

    def __init__(self):
        super().__init__()
        self.storage_devices, self.last_use, self.clock = {}, {}, 0
        self.live_bytes, self.peak_bytes = Counter(), Counter()
        self.on_allocation = lambda device_name, nbytes: None

    def get_device_name(self, tensor):
        return self.storage_devices.get(get_storage_id(tensor), HOST)

    def track_tensor(self, tensor, device_name):
        storage, key = tensor.untyped_storage(), get_storage_id(tensor)
        if device_name != HOST and key not in self.storage_devices:
            self.on_allocation(device_name, self.live_bytes[device_name] + storage.nbytes())
            self.storage_devices[key] = device_name
            self.live_bytes[device_name] += storage.nbytes()
            self.peak_bytes[device_name] = max(self.peak_bytes[device_name], self.live_bytes[device_name])
            weakref.finalize(storage, self._untrack_storage, key, storage.nbytes())
        return tensor

    def _untrack_storage(self, key, nbytes):
        self.live_bytes[self.storage_devices.pop(key)] -= nbytes
        self.last_use.pop(key, None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = list_tensors(args, kwargs)
        input_devices = {
            self.get_device_name(tensor) for tensor in inputs if tensor.ndim or self.get_device_name(tensor) != HOST
        }
        assert len(input_devices) <= 1, f"{func} mixes {sorted(input_devices)}"
        result, device_name = func(*args, **kwargs or {}), next(iter(input_devices), HOST)
        if device_name != HOST:
            self.clock += 1
            self.last_use |= dict.fromkeys(map(get_storage_id, inputs), self.clock)
            for tensor in list_tensors(result):
                self.track_tensor(tensor, device_name)
        return result
