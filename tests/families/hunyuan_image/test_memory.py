"""Plans and peaks at the published size, from files that have only their headers on disk."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from dev import synth
from sdcli.families.hunyuan_image import vae_model as hunyuan_vae
from sdcli.families.hunyuan_image.config import MoeConfig
from sdcli.families.hunyuan_image.model import HunyuanImageModel, Segment
from sdcli.families.model_loader import recognize_model
from sdcli.kernels.reference import FoldedGroupNorm, Kernels
from sdcli.nn.scope import Scope, TensorSource
from sdcli.options.models import ModelOptions
from sdcli.specs.network_config import Workload
from tests.families.hunyuan_image import files
from tests.families.test_workspace import measure_peak_activations
from tests.input_images import write_test_image
from tests.sim.gpu import SimulatedHost
from tests.sim.meter import Meter
from tests.tiny import GIB

MOE, VAE, VISION = files.FULL_SIZE


@pytest.fixture(scope="module")
def sparse_directory(tmp_path_factory):
    directory = files.write_sparse(tmp_path_factory.mktemp("sparse") / "model")
    yield directory
    for path in directory.iterdir():
        path.unlink()


def test_every_stored_tensor_is_used(sparse_directory, caplog):
    model = recognize_model(ModelOptions(model=str(sparse_directory)))
    assert tuple(model.parts[name].config for name in ("diffusion_model", "vae", "llm_vision")) == files.FULL_SIZE
    used_count = sum(
        ref.element_count for part in model.parts.values() for tensor in part.tensors.values() for ref in tensor.pieces
    )
    assert used_count == sum(ref.element_count for ref in model.sources["model"].tensors.values()) > 80e9
    assert not caplog.records


@pytest.mark.parametrize("extra_flags", [(), ("-r", "a.png", "--model-args", "hunyuan_stages=think+recaption")])
def test_model_fits_8_gib_of_vram_and_16_gib_of_ram(sdcli, sparse_directory, extra_flags):
    write_test_image("a.png", 100, 100)
    flags = ("-p", "a cat", "-W", 1024, "-H", 1024, "--dry-run", "--assume-memory", "cuda0=8,ram=16", "--json")
    plan = sdcli.expect_success("-m", sparse_directory, *flags, *extra_flags).json
    diffusion = plan["components"]["diffusion"]
    assert plan["fits"] and (diffusion["compute"], diffusion["params"]) == ("cuda0", "disk")
    assert (plan["components"]["vae"]["compute"], plan["components"]["vae"]["method"]) == ("cuda0", "whole")
    layer_bytes = diffusion["bytes"] / MOE.num_layers
    assert (
        diffusion["peak_bytes"]["cuda0"] - diffusion["workspace_bytes"] - diffusion["resident_bytes"] < layer_bytes / 4
    )


@pytest.mark.parametrize("decodes", [True, False])
def test_vae_activation_estimate_bounds_peak(decodes):
    config, build = (
        replace(VAE, layers_per_block=1),
        hunyuan_vae.build_decoder if decodes else hunyuan_vae.build_encoder,
    )

    def run_network(scope, allocate):
        scope.kernels.compute_moments = lambda x: []  # skipped for speed: it allocates many small slices
        scope.kernels.fold_group_norm = lambda norm, _: FoldedGroupNorm(norm.weight, norm.bias)
        build(scope, config)(allocate(1, 32, 48, 32) if decodes else allocate(1, 512, 768, 3))

    assert (
        1
        <= config.estimate_activation_count(Workload(32, 48, (1,))) / measure_peak_activations(config, run_network)
        < 1.25
    )


@pytest.mark.parametrize(("latent_size", "prompt_lengths"), [(32, (64, 64)), (24, (600,))])
def test_first_step_activation_estimate_bounds_peak(latent_size, prompt_lengths):
    """Uses the published size ratios, with every token routed to every expert."""
    config, meter = MoeConfig(256, 2, 4, 1, 64, 2, 2, 192, 192, 100, 8, 64), Meter()
    device = SimulatedHost(meter, "gpu")
    kernels = Kernels(torch.bfloat16, device.copy_to_device, device.copy_to_host)
    weights = {
        name: weight if re.match(config.lookup_table_pattern, name) else kernels.cast_to_device(weight)
        for name, weight in synth.make_random_weights(config).items()
    }
    weight_bytes = meter.live_bytes["gpu"]
    with meter:
        network = HunyuanImageModel(Scope(TensorSource(weights), kernels), config, with_lm_head=False)
        prefixes = [Segment(None).append_tokens(network.embed_tokens([0] * length)) for length in prompt_lengths]
        image = network.embed_latent(torch.zeros(1, latent_size, latent_size, 8), 1000)
        network(
            prefixes, [Segment(prefix.segment, causal=False, is_last=True).append_tokens(image) for prefix in prefixes]
        )
    ratio = config.estimate_activation_count(Workload(latent_size, latent_size, prompt_lengths)) / (
        (meter.peak_bytes["gpu"] - weight_bytes) / 2
    )
    assert 1 <= ratio < 1.5


@pytest.mark.full_size
def test_full_hidden_size_runs_in_less_than_half_the_weight_memory():
    """Uses one layer and the full-size VAE, at a sixteenth of the image area."""
    directory, max_ram_gib = (
        files.write_sparse(Path("model"), (replace(MOE, num_layers=1), VAE, VISION), base_size=256),
        3,
    )
    arguments = ["-m", directory, "-p", "a cat", "--steps", 1, "--backend", "cpu", "--max-ram", max_ram_gib, "--json"]
    process = subprocess.run([sys.executable, "-m", "sdcli", *map(str, arguments)], capture_output=True, check=True)
    report = json.loads(process.stdout)
    peak, planned = report["peak_bytes"]["ram"], report["plan"]["peak_bytes"]["ram"]
    print(f"{planned >> 20} MiB planned, {peak >> 20} measured, {report['plan']['components']}")
    assert (
        peak
        <= planned
        <= max_ram_gib * GIB
        < sum(component["bytes"] for component in report["plan"]["components"].values()) / 2
    )
