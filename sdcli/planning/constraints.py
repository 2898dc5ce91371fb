"""The placement flags, resolved against the devices of a machine."""

from collections.abc import Mapping
from dataclasses import dataclass

from sdcli.errors import InvalidRequestError
from sdcli.options.devices import PlacementOptions
from sdcli.options.placement import DEFAULT_KEY, DISK
from sdcli.planning.hardware_probe import MIB, RAM, Device, Machine

GPU_MARGIN = 512 * MIB  # always left free, for libraries and other processes
RAM_RESERVE = 2048 * MIB

PARENT_COMPONENTS = {"high_noise": "diffusion", "preview": "vae"}  # each key inherits the flags of its value

OffloadDevice = Device | None  # where streamed weights are stored between uses; None means their file


def get_setting[Value](settings: Mapping[str, Value], name: str, default: Value) -> Value:
    """Return the setting for the component or device `name`, else the flag's default entry, else `default`."""
    return settings.get(PARENT_COMPONENTS.get(name, name), settings.get(DEFAULT_KEY, default))


@dataclass(frozen=True)
class PlacementConstraints:
    machine: Machine
    options: PlacementOptions
    compute_devices: Mapping[str, tuple[Device, ...]]  # --backend, by component
    offload_devices: Mapping[str, OffloadDevice]  # --params-backend, by component
    vram_limits: Mapping[str, int]  # --max-vram in bytes, by device name

    @property
    def auto_fit(self) -> bool:
        return self.options.auto_fit == "on" and not self.offload_devices

    def is_row_split(self, component: str) -> bool:
        return get_setting(dict(self.options.split_mode), component, "layer") == "row"

    def get_vram_limit(self, gpu: Device) -> int:
        """Return --max-vram for `gpu` in bytes: 0 if it is unset, negative if it is the amount to leave free."""
        return get_setting(self.vram_limits, gpu.name, 0)

    def get_gpu_budget(self, gpu: Device) -> int:
        """Return the bytes of `gpu` that --max-vram allows, or without it the free memory minus `GPU_MARGIN`."""
        limit = self.get_vram_limit(gpu)
        if limit > 0:
            return min(limit, gpu.free_bytes)
        return max(gpu.free_bytes - (-limit or GPU_MARGIN), 0)

    def get_usable_bytes(self, gpu: Device) -> int:
        """Return the budget of `gpu`, reduced if necessary so that `GPU_MARGIN` stays free."""
        return max(min(self.get_gpu_budget(gpu), gpu.free_bytes - GPU_MARGIN), 0)

    def list_ram_budgets(self) -> list[int]:
        """Return the RAM budgets to try, in order.

        The first leaves sd-cli's reserve free. That can be all the RAM of a small machine, so the others reserve less.
        """
        free_bytes = self.machine.cpu.free_bytes
        unified_gpus = [gpu for gpu in self.machine.gpus if gpu.memory_pool == RAM]
        limits = [self.get_gpu_budget(gpu) for gpu in unified_gpus if self.get_vram_limit(gpu)]
        if self.options.max_ram:
            limits.append(self.options.max_ram)
        if limits:
            return [min(free_bytes, *limits)]
        return [max(free_bytes - max(RAM_RESERVE, free_bytes // 10), 0), free_bytes - free_bytes // 10, free_bytes]


def resolve_constraints(options: PlacementOptions, machine: Machine) -> PlacementConstraints:
    """Resolve the device names in `options` on `machine`, or on the machine that --assume-memory describes."""
    if options.assume_memory:
        if not options.dry_run:
            raise InvalidRequestError(
                "--assume-memory requires --dry-run; to limit the memory of a run, use --max-vram or --max-ram"
            )
        machine = machine.assume_memory(dict(options.assume_memory))

    cpu_flags = {"te": options.clip_on_cpu, "vae": options.vae_on_cpu, "controlnet": options.control_net_cpu}
    compute_names = {component: "cpu" for component, is_set in cpu_flags.items() if is_set} | dict(options.backend)
    offload_names = ({DEFAULT_KEY: "cpu"} if options.offload_to_cpu else {}) | dict(options.params_backend)
    return PlacementConstraints(
        machine,
        options,
        {component: _resolve_compute_devices(machine, names) for component, names in compute_names.items()},
        {component: _resolve_offload_device(machine, name) for component, name in offload_names.items()},
        {_resolve_gpu_name(machine, name): limit for name, limit in options.max_vram},
    )


def _resolve_compute_devices(machine: Machine, device_list: str) -> tuple[Device, ...]:
    """Return the distinct devices in `device_list`, a --backend value such as "cuda0&cuda1"."""
    names = [name.strip() for name in device_list.split("&") if name.strip()] or [device_list]
    if DISK in names:
        raise InvalidRequestError("--backend: 'disk' is not a compute device; use --params-backend disk")
    if len(names) > 1 and {"auto", "default"} & set(names):
        raise InvalidRequestError(f"--backend: the list '{device_list}' must name its devices, as in cuda0&cuda1")
    return tuple(dict.fromkeys(machine.find_device("--backend", name) for name in names))


def _resolve_offload_device(machine: Machine, name: str) -> OffloadDevice:
    return None if name == DISK else machine.find_device("--params-backend", name, other_choices=(DISK,))


def _resolve_gpu_name(machine: Machine, name: str) -> str:
    """Return the canonical form of `name`, a key of --max-vram."""
    if name == DEFAULT_KEY:
        return name
    device = machine.find_device("--max-vram", name)
    if not device.is_gpu:
        raise InvalidRequestError(f"--max-vram: '{name}' is not a GPU; use --max-ram")
    return device.name
