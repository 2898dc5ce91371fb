"""Tests of tensor usage, plans and errors on the published model's shapes, in sparse files."""

import gzip
import json
import math
import re
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sdcli.families.model_loader import recognize_model
from sdcli.families.sensenova.config import BACKBONE_PREFIX
from sdcli.families.sensenova.model import ImageGenerator, UnderstandingModel
from sdcli.options.models import ModelOptions
from sdcli.specs.network_config import Workload
from tests import tiny
from tests.families.sensenova import oracle
from tests.families.test_workspace import measure_peak_activations
from tests.published import build_module_shapes, compute_fingerprint

MIB = 1 << 20


def write_sparse_model(shapes, path="U1.5.safetensors"):
    """Write all-zero weights in the published dtypes: f32 for most of the generation half, otherwise bf16."""
    header, end = {}, 0
    for name, shape in shapes.items():
        dtype, size = ("F32", 4) if re.search(r"layers\.(?!39|4\d).*_mot_gen|_embedder", name) else ("BF16", 2)
        start, end = end, end + size * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    return path


@pytest.fixture(scope="module")
def shapes():
    return build_module_shapes(oracle.import_pipeline_module().SenseNovaU1DiT)


@pytest.fixture
def published(shapes):
    yield write_sparse_model(shapes)
    Path("U1.5.safetensors").unlink()


def test_shapes_and_dtypes_match_the_manifest(shared, published):
    manifest = json.loads(gzip.decompress((shared / "manifests/sensenova-u15-preview.json.gz").read_bytes()))
    tensors = recognize_model(ModelOptions(model=published)).sources["model"].tensors
    assert {name: {"shape": [*ref.shape], "dtype": ref.format.name} for name, ref in tensors.items()} == manifest[
        "tensors"
    ]


def test_every_tensor_is_used_once_or_explicitly_ignored(shapes, published, caplog):
    assert compute_fingerprint(shapes) == "90bb0c235120a99ea78f9912471de82a"
    model = recognize_model(ModelOptions(model=published))
    used = [ref.name for part in model.parts.values() for tensor in part.tensors.values() for ref in tensor.pieces]
    text_output_names = ["language_model.lm_head.weight", f"{BACKBONE_PREFIX}.norm.weight"]
    image_input_names = [
        f"vision_model.embeddings.{layer}_embedding.{suffix}"
        for layer in ("patch", "dense")
        for suffix in ("weight", "bias")
    ]
    assert sorted(used + text_output_names + image_input_names) == sorted(shapes)
    assert model.family.name == "sensenova-u1" and not caplog.records


def test_2048_pixel_image_fits_8_gib_of_vram_and_16_gib_of_ram(sdcli, published):
    outcome = sdcli.expect_success(
        "-m", published, "-p", "a cat", "--dry-run", "--assume-memory", "cuda0=8,ram=16", "--json"
    )
    plan = outcome.json
    assert "2048x2048, 50 steps of euler publisher, CFG 4" in outcome.err
    assert plan["peak_bytes"]["cuda0"] <= 8 * tiny.GIB and plan["peak_bytes"]["ram"] <= 16 * tiny.GIB
    assert {name: component["compute"] for name, component in plan["components"].items()} == {
        "te": "cuda0",
        "diffusion": "cuda0",
    }


def test_insufficient_memory_error_states_the_requirement(sdcli, published):
    assert re.search(r"needs .*\d", sdcli.expect_failure("-m", published, "-W", 8192, "-H", 8192, "--max-ram", 2))


@pytest.mark.parametrize(("side", "prompt_lengths", "sequential"), [(2048, (300, 9), False), (1024, (12288, 9), True)])
def test_activation_estimates_bound_peaks(published, side, prompt_lengths, sequential):
    parts = recognize_model(ModelOptions(model=published)).parts
    workload = Workload(side, side, prompt_lengths, sequential_branches=sequential)
    understanding_config, generation_config = (
        replace(parts[name].config, num_layers=3) for name in ("llm", "diffusion_model")
    )

    def run_generation(scope, allocate):
        network = ImageGenerator(scope, generation_config)
        branches = [
            network.build_prefix(torch.empty(length, generation_config.kv_cache_dim), side, side)
            for length in prompt_lengths
        ]
        inputs = allocate(side, side, 3), allocate(2, 1, 256), network.compute_patch_rope(side, side)
        torch.cat(
            [network(*inputs, group, ()) for group in ([[branch] for branch in branches] if sequential else [branches])]
        )

    def run_understanding(scope, _):
        UnderstandingModel(scope, understanding_config)([[1] * length for length in prompt_lengths])

    for config, run_network in ((generation_config, run_generation), (understanding_config, run_understanding)):
        assert 1 <= config.estimate_activation_count(workload) / measure_peak_activations(config, run_network) < 1.4


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (("--prediction", "eps"), "--prediction eps"),
        (("--model-args", "text_length=64"), "does not use text_length"),
        (("--tokenizer", "tokenizer.json"), "is bundled"),
        (("--vae", "demo"), "does not use --vae"),
        (("--llm", "demo"), "needs a SenseNova understanding half"),
        (("-r", Path(__file__).parents[3] / ".ci/smoke.png"), "takes no reference images"),
        (("-p", "1" * 12288), "--prompt: with its template it has 12"),
        (("-n", "1" * 12288), "--negative-prompt: with its template it has 12297 tokens, and 12288 fit"),
    ],
)
def test_invalid_flags_are_rejected(sdcli, model_directory, flags, expected_message):
    assert expected_message in sdcli.expect_failure("-m", model_directory, *tiny.QUICK_ARGUMENTS, *flags)


def test_size_rounding_and_prompt_weights_log_warnings(sdcli, model_directory):
    log = sdcli.expect_success("-m", model_directory, "-p", "a (cat:1.3)", "--steps", 1, "-W", 40, "-H", 1).err
    assert "rounded up to 64x32" in log and "as plain text" in log


def test_a_missing_shard_is_named(sdcli, pipeline):
    model_directory = oracle.save_shards(pipeline.dit.state_dict(), Path("model"))
    (model_directory / "model-00003-of-00005.safetensors").unlink()
    assert "model-00003-of-00005.safetensors" in sdcli.expect_failure("-m", model_directory)


@pytest.mark.parametrize(
    ("dropped", "added", "expected_message"),
    [
        (
            r"layers\.7\.mlp_mot_gen\.down",
            {},
            f"lacks the tensor {BACKBONE_PREFIX}.layers.7.mlp_mot_gen.down_proj.weight",
        ),
        (r"layers\.(?!.*_mot_gen)", {}, "without all of its parts"),
        (r"layers\.41\.(?!.*_mot_gen)", {}, "it has 41 layers"),
        (r"fm_head", {"fm_modules.fm_head.0.weight": [4096, 4096]}, "pixel head is not U1.5's"),
        (r"embed_tokens", {f"{BACKBONE_PREFIX}.embed_tokens.weight": [151669, 4096]}, "truncated"),
    ],
)
def test_incomplete_models_are_rejected(sdcli, shapes, published, dropped, added, expected_message):
    write_sparse_model({name: shape for name, shape in shapes.items() if not re.search(dropped, name)} | added)
    assert expected_message in sdcli.expect_failure("-m", published)


def test_unsupported_noise_scale_mode_is_rejected(sdcli, published):
    Path("U1.5.config.json").write_text('{"transformer": {"noise_scale_mode": "dynamic_sqrt"}}')
    assert "noise_scale_mode" in sdcli.expect_failure("-m", published)


@pytest.mark.full_size
def test_full_hidden_size_runs_in_less_than_half_the_weight_memory():
    model = Path(
        write_sparse_model(build_module_shapes(oracle.import_pipeline_module().SenseNovaU1DiT, num_hidden_layers=4))
    )
    flags = ["-p", "a cat", "-W", "512", "-H", "512", "--steps", "2", "--backend", "cpu", "--max-ram", "1.5", "--json"]
    process = subprocess.run([sys.executable, "-m", "sdcli", "-m", model, *flags], capture_output=True, check=True)
    report = json.loads(process.stdout)
    peak, planned = report["peak_bytes"]["ram"], report["plan"]["peak_bytes"]["ram"]
    weights = sum(component["bytes"] for component in report["plan"]["components"].values())
    print(f"{weights // MIB} MiB of weights, {planned // MIB} planned, {peak // MIB} measured, {report['seconds']}")
    model.unlink()
    assert peak <= planned <= 1.5 * tiny.GIB < weights / 2
