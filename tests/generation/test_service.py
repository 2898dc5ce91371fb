"""One process serves many requests with the pixels of separate commands, and keeps no state but the weight cache."""

import gc
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image

from sdcli.cli.parser import parse_arguments
from sdcli.engine.cancellation import CancellationToken
from sdcli.errors import InvalidRequestError, NonFiniteError
from sdcli.generation import service as service_module
from sdcli.generation.events import GenerationEvents
from sdcli.generation.service import GenerationService
from sdcli.networks.unet.model import UNet
from sdcli.options.table import parse_request
from tests import tiny
from tests.families.wan.conftest import wan  # noqa: F401
from tests.generation.common import write_demo_copy, write_demo_lora
from tests.sim.gpu import Simulation

MIB = 1 << 20
BASE_ARGUMENTS = ("-p", "a cat", "-W", 64, "-H", 64, "--steps", 2)


def make_request(*arguments):
    return parse_request(parse_arguments([str(argument) for argument in (*BASE_ARGUMENTS, *arguments)]))


def read_pixels(path):
    with Image.open(path) as image:
        return image.tobytes()


def generate_pixels(service, *arguments):
    response = service.generate(make_request(*arguments, "-o", "served.png"))
    assert response.error is None
    return read_pixels("served.png")


def run_separate_command(sdcli, *arguments):
    sdcli.expect_success(*BASE_ARGUMENTS, *arguments, "-o", "separate.png")
    return read_pixels("separate.png")


def count_live_tensors():
    gc.collect()
    return sum(type(value) is torch.Tensor for value in gc.get_objects())


class CancelingEvents(GenerationEvents):
    """Cancels the request after `step_limit` steps."""

    def __init__(self, step_limit):
        self.token, self.step_limit, self.step_count = CancellationToken(), step_limit, 0

    def track_progress(self, step_count):
        return nullcontext(self.count_step)

    def count_step(self):
        self.step_count += 1
        if self.step_count == self.step_limit:
            self.token.cancel()


@pytest.fixture
def service():
    return GenerationService(tiny.make_machine())


def test_50_mixed_requests_match_separate_commands_with_flat_memory(sdcli, service, sd1, sdxl, flow, wan):  # noqa: F811
    write_demo_lora("ink.safetensors", seed=1)
    Image.effect_noise((64, 64), 64).convert("RGB").save("input.png")
    tiny.write_modified_copy(
        sd1, Path("nan.safetensors"), lambda tensors: tensors["model.diffusion_model.out.2.bias"].fill_(torch.nan)
    )
    short_text = ("--model-args", "text_length=16")
    replaced_model = ("-m", "replaced.safetensors")
    commands = [
        ("-m", sd1),
        ("-m", sd1, "-p", "a dog", "-i", "input.png", "--clip-skip", 2),
        ("-m", sdxl),
        ("-m", flow("flux1-dev")[1], *short_text),
        ("-m", wan("t2v-a14b")[1], *short_text, "-M", "vid_gen", "--video-frames", 1, "--high-noise-steps", 1),
        replaced_model,
        (*replaced_model, "-p", "a cat<lora:ink:1>"),
        (*replaced_model, "-p", "a cat<lora:ink:0.5>"),
    ]
    expected_pixels, tensor_counts, resident_bytes, cached_bytes = {}, [], [], []
    for round_index in range(5):  # each round has ten requests
        is_model_replaced = round_index in (0, 2)
        if is_model_replaced:
            write_demo_copy("replaced.safetensors", scale=1 + round_index / 4)
            for command in commands:
                if round_index == 0 or command[:2] == replaced_model:
                    previous_pixels = expected_pixels.get(command)
                    expected_pixels[command] = run_separate_command(sdcli, *command)
                    assert expected_pixels[command] != previous_pixels
        for command in commands:
            previous = service.cache_statistics
            assert generate_pixels(service, *command) == expected_pixels[command], (round_index, command)
            if round_index and not (is_model_replaced and command[:2] == replaced_model):
                assert service.cache_statistics.miss_count == previous.miss_count
                assert service.cache_statistics.hit_count >= previous.hit_count + 3

        events = CancelingEvents(step_limit=1)
        canceled = service.generate(make_request("-m", sdxl, "-o", "canceled.png"), events, events.token)
        assert canceled.is_canceled and events.step_count == 1 and not Path("canceled.png").exists()
        failed = service.generate(make_request("-m", "nan.safetensors", "-o", "failed.png"))
        assert isinstance(failed.error, NonFiniteError) and not failed.outputs

        tensor_counts.append(count_live_tensors())
        resident_bytes.append(psutil.Process().memory_info().rss)
        cached_bytes.append(service.cache_statistics.total_bytes)
    assert len(set(cached_bytes)) == 1 and len(set(tensor_counts[1:])) == 1
    assert resident_bytes[-1] - resident_bytes[1] < 16 * MIB


def test_replacement_with_the_same_size_and_mtime_is_reloaded(sdcli, service):
    write_demo_copy("model.safetensors")
    original_pixels = generate_pixels(service, "-m", "model.safetensors")
    write_demo_copy("other.safetensors", scale=1.5)
    shutil.copystat("model.safetensors", "other.safetensors")
    os.replace("other.safetensors", "model.safetensors")
    pixels = generate_pixels(service, "-m", "model.safetensors")
    assert original_pixels != pixels == run_separate_command(sdcli, "-m", "model.safetensors")


@pytest.mark.parametrize("flags", [("--type", "q8_0"), ("--dtype", "bf16"), ("--circular",), ("--fast",)], ids=str)
def test_cached_weights_do_not_change_the_pixels_of_other_flags(sdcli, service, flags):
    default_pixels = generate_pixels(service, "-m", "demo")
    expected_pixels = run_separate_command(sdcli, "-m", "demo", *flags)
    for _ in range(2):
        assert generate_pixels(service, "-m", "demo", *flags) == expected_pixels
    assert generate_pixels(service, "-m", "demo") == default_pixels


def test_cancellation_returns_the_finished_outputs(service, sd1):
    events = CancelingEvents(step_limit=3)
    response = service.generate(make_request("-m", sd1, "-b", 3, "-o", "%d.png"), events, events.token)
    assert response.is_canceled and [output["path"] for output in response.outputs] == os.listdir() == ["0.png"]


def test_each_response_has_only_its_warnings_and_nothing_is_printed(service, sd1, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("sdcli"), "propagate", False)
    capsys.readouterr()
    responses = [service.generate(make_request("-m", sd1, "-W", width, "--dry-run")) for width in (60, 64, 60)]
    assert [len(response.warnings) for response in responses] == [1, 0, 1]
    assert all(response.plan.fits for response in responses) and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("flags", [("-M", "convert"), ("--jobs", "a.txt"), ("--from-image", "a.png"), ("-o", "-")])
def test_unsupported_request_returns_an_error(service, sd1, flags):
    assert isinstance(service.generate(make_request("-m", sd1, *flags)).error, InvalidRequestError)


def test_requests_from_several_threads_run_one_at_a_time(sdcli, service, sd1):
    requests = [make_request("-m", sd1, "-o", f"{index}.png") for index in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert not any(response.error for response in pool.map(service.generate, requests))
    assert {read_pixels(f"{index}.png") for index in range(3)} == {run_separate_command(sdcli, "-m", sd1)}
    assert service.cache_statistics.miss_count == 3


def test_thread_count_and_memory_cap_are_restored(sd1):
    thread_count = torch.get_num_threads()
    simulation = Simulation(1024 * MIB)
    with simulation:
        generate_pixels(GenerationService(simulation.machine), "-m", sd1, "-t", thread_count + 1, "--max-vram", 0.5)
    assert torch.get_num_threads() == thread_count and simulation.gpus[0].memory_limit > 1024 * MIB


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="only Linux can reset the peak of RAM")
def test_peak_bytes_exclude_earlier_requests(service, sd1):
    first = service.generate(make_request("-m", sd1))
    torch.ones(256 * MIB, dtype=torch.uint8)
    second = service.generate(make_request("-m", sd1))
    assert second.statistics.peak_bytes["ram"] < psutil.Process().memory_info().rss + 128 * MIB
    assert first.statistics.peak_bytes["ram"] > 0


def test_cache_evicts_the_least_recently_used_component(sd1, sdxl):
    unlimited = GenerationService(tiny.make_machine())
    generate_pixels(unlimited, "-m", sdxl)
    service = GenerationService(tiny.make_machine(), max_cache_bytes=unlimited.cache_statistics.total_bytes)
    for model in (sd1, sdxl, sdxl):
        generate_pixels(service, "-m", model)
    assert service.cache_statistics == (3, 6, 3, unlimited.cache_statistics.total_bytes)
    service.clear_cache()
    assert service.cache_statistics.component_count == 0


def test_cache_and_running_stage_stay_within_a_smaller_budget(sd1):
    simulation = Simulation(1024 * MIB)
    service = GenerationService(simulation.machine)
    plan = service.generate(make_request("-m", sd1, "--dry-run")).plan
    budget = plan.peaks["cuda0"] + 1024
    with simulation:
        generate_pixels(service, "-m", "demo")
        assert service.cache_statistics.total_bytes > budget
        response = service.generate(make_request("-m", sd1, "--max-vram", budget / tiny.GIB))
    assert response.error is None and response.warnings == [] and simulation.oom_count == 0
    assert service.cache_statistics.total_bytes <= budget


def test_out_of_memory_evicts_the_cache_before_changing_the_plan(service, sd1, monkeypatch):
    expected_pixels = generate_pixels(service, "-m", sd1)
    forward, failures = UNet.__call__, [MemoryError()]

    def run_forward_or_fail(*arguments):
        if failures:
            raise failures.pop()
        return forward(*arguments)

    monkeypatch.setattr(UNet, "__call__", run_forward_or_fail)
    response = service.generate(make_request("-m", sd1, "-o", "retried.png"))
    assert response.warnings == [] and response.statistics.plan is response.plan
    assert read_pixels("retried.png") == expected_pixels


def test_planner_counts_cached_bytes_as_free(sd1, monkeypatch):
    machine, service = tiny.make_machine(), GenerationService()

    def probe_free_memory():
        free_bytes = machine.cpu.free_bytes - service.cache_statistics.total_bytes
        return replace(machine, cpu=replace(machine.cpu, free_bytes=free_bytes))

    monkeypatch.setattr(service_module, "probe_machine", probe_free_memory)
    first, second = (service.generate(make_request("-m", sd1)) for _ in range(2))
    assert service.cache_statistics.hit_count == 3 and first.plan.ram_budget == second.plan.ram_budget
