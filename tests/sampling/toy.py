"""Helpers that run the sampling loop from flags, with analytic denoisers."""

import json
import math
from pathlib import Path

import torch

from sdcli.generation.sampling_resolution import SamplingCapabilities, resolve_sampling
from sdcli.options.flag import list_group_flags
from sdcli.options.sampling import SamplingOptions
from sdcli.options.sampling_settings import FlowConfig, SamplingSettings
from sdcli.sampling.loop import SamplerInputs, build_sigma_schedule, run_sampler
from sdcli.sampling.parameterizations import build_parameterization
from sdcli.sampling.rng import Philox

# The results of sd-cli's denoiser.hpp and guidance.cpp with the network of `make_sine_network`, by model and flags.
SD_CLI_RESULTS = json.loads(Path(__file__).with_name("sd_cli.json").read_text())
MODEL_DEFAULTS = {
    "eps": SamplingSettings(),
    "v": SamplingSettings(),
    "edm_v": SamplingSettings(scheduler="exponential"),
    "sd2": SamplingSettings(ays_table="sd2"),
    "sdxl": SamplingSettings(ays_table="sdxl"),
    "flow": SamplingSettings(sampler="euler", flow=FlowConfig(3, (math.log(3), math.log(3)))),
    "flux": SamplingSettings(
        sampler="euler", scheduler="flux", flow=FlowConfig(math.exp(1.15), (0.5, 1.15), flag_is_exponent=True)
    ),
}
FLAGS = {flag.name: (field, flag) for field, flag, _ in list_group_flags(SamplingOptions)}
ALL_CAPABILITIES = SamplingCapabilities(
    skippable_layers=24, has_image_guidance=True, shifts_timesteps=True, has_init_image=True
)


def resolve_settings(line, capabilities=ALL_CAPABILITIES):
    """Return the parameterization and the settings for a `line` such as `eps --steps 4`."""
    model, *arguments = line.split()
    values = {
        FLAGS[name][0]: FLAGS[name][1].parse_value(text)
        for name, text in zip(arguments[::2], arguments[1::2], strict=True)
    }
    settings = resolve_sampling(
        SamplingOptions(**values), MODEL_DEFAULTS[model], capabilities._replace(is_edm=model == "edm_v")
    )
    return build_parameterization(model, settings), settings


def get_sigmas(line, image_seq_len=1024, **options):
    return build_sigma_schedule(*resolve_settings(line), image_seq_len, **options)


def make_sine_network(settings):
    """Return a network whose output depends on all of its inputs."""

    def predict(x, timestep, passes):
        element_indices = torch.arange(x.numel()).reshape(x.shape)
        branch_codes = [
            ("prompt", "negative", "imageless").index(settings.branches[forward_pass.branch_index])
            for forward_pass in passes
        ]
        phases = [
            code / 2 + bool(forward_pass.skipped_layers)
            for code, forward_pass in zip(branch_codes, passes, strict=True)
        ]
        return torch.cat(
            [0.8 * x + 0.2 * torch.sin(x + 0.003 * timestep + element_indices + phase) for phase in phases]
        )

    return predict


def make_seeded_inputs(shape=(1, 2, 2, 1), **options):
    rng = Philox(42)
    return SamplerInputs(rng.sample_normal(shape), lambda: rng.sample_normal(shape), **options)


def collect_steps(line, inputs=None, make_network=make_sine_network):
    """Return the output of every step of the sampler that `line` selects."""
    parameterization, settings = resolve_settings(line)
    return list(
        run_sampler(
            make_network(settings),
            parameterization,
            build_sigma_schedule(parameterization, settings, 1024),
            inputs or make_seeded_inputs(),
            settings,
        )
    )
