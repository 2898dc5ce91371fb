"""Tests of reading weights on several threads, as for a real GPU. The simulated GPU tracks only one thread."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from dev.compare import compute_psnr
from sdcli.runtime import weight_loader
from sdcli.runtime.device_backends import READER_THREAD_COUNT, DeviceBackend
from tests import tiny
from tests.adapters.test_command import LORA_PROMPT_FLAGS, create_full_lora
from tests.sim.gpu import POISON


class ThreadedHardware(DeviceBackend):
    def __init__(self, events):
        self.events = events

    def allocate_bytes(self, nbytes):
        return torch.full((nbytes,), POISON, dtype=torch.uint8)

    def create_reader_pool(self):
        return ThreadPoolExecutor(READER_THREAD_COUNT)

    def free_reader_workspaces(self):
        self.events.append("settle")


def make_machine(hardware):
    return replace(tiny.make_machine(gpus=(8, 8)), driver=lambda device: hardware if device.is_gpu else DeviceBackend())


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--type", "f8_e4m3"),
        ("--type", "q8_0", *LORA_PROMPT_FLAGS),
        ("--backend", "cuda0&cuda1", *LORA_PROMPT_FLAGS),
        ("--backend", "cuda0&cuda1", "--split-mode", "row"),
    ],
    ids=str,
)
def test_threaded_reads_produce_the_single_threaded_image(sdcli, sd1, flags):
    create_full_lora(sd1)
    backends = (DeviceBackend(), ThreadedHardware([]))
    single_threaded, threaded = (
        sdcli.render_image("-m", sd1, "--dtype", "f32", *flags, machine=make_machine(hardware)) for hardware in backends
    )
    assert compute_psnr(single_threaded, threaded) == float("inf")


def test_workspaces_are_not_freed_before_all_reads_complete(sdcli, sd1, monkeypatch):
    """The call after loading frees the cuBLAS workspaces of all threads, on all devices."""
    events, wait_for_reads = [], weight_loader.WeightLoader.wait_for_reads

    def wait_and_check(loader):
        event_count = len(events)
        wait_for_reads(loader)
        assert len(events) == event_count

    monkeypatch.setattr(weight_loader.WeightLoader, "wait_for_reads", wait_and_check)
    sdcli.render_image(
        "-m", sd1, "--dtype", "f32", "--backend", "cuda0&cuda1", machine=make_machine(ThreadedHardware(events))
    )
    assert events
