"""OrbitQuant files, and rendering from them."""

import json
import math
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dev.compare import compute_psnr
from sdcli.adapters.lora_loader import attach_loras
from sdcli.families.model_loader import recognize_model
from sdcli.kernels.cpu.backend import CpuKernels
from sdcli.kernels.reference import AffineParameters, Kernels
from sdcli.options.adapters import AdapterOptions
from sdcli.options.models import ModelOptions
from sdcli.options.tags import LoraTag
from sdcli.planning.weight_layout import get_compute_format, make_weight_entry
from sdcli.quantization import orbit
from sdcli.runtime.rotated_weights import RotatedWeight
from sdcli.runtime.tensor_reading import read_entry, read_into
from tests import tiny
from tests.conversion.test_types import FEED_FORWARD_WEIGHT, compute_relative_error
from tests.sim.gpu import Simulation

SDXL_EXPORT = {
    "tensors": 1680,
    "parameters": 2_567_463_684,
    "quantized_tensors": 722,
    "quantized_parameters": 2_207_744_000,
    "packed_bytes": 827_904_000,
    "row_norm_bytes": 2_872_320,
    "kept_bytes": 719_439_368,
}


def list_orbit_tensors(report):
    return {name for name, tensor_report in report["tensors"].items() if tensor_report["type"].startswith("ORBIT")}


def synthesize_sdxl(shared, *flags):
    tool, manifest = shared / "tools/synth_checkpoint.py", shared / "manifests/sdxl-base-single-file.json.gz"
    subprocess.run([sys.executable, tool, manifest, "sdxl.safetensors", *flags], check=True)
    return Path("sdxl.safetensors")


def test_sdxl_has_the_tensors_and_sizes_of_the_published_export(convert, shared):
    report = convert("a.safetensors", "-m", synthesize_sdxl(shared, "--hollow"), "--type", "orbit_w3a4", "--dry-run")
    assert report["components"]["diffusion"].items() >= SDXL_EXPORT.items()
    listing = next(shared.glob("sources/003_*")).read_text()
    assert list_orbit_tensors(report) == set(re.findall(r"(\S+) shape=", listing))


@pytest.mark.full_size
def test_sdxl_is_written_as_reported_and_renders(sdcli, convert, shared):
    source, path = synthesize_sdxl(shared), Path("a.safetensors")
    try:
        report = convert(path, "-m", source, "--type", "orbit_w3a4")
        source.unlink()
        sizes = dict.fromkeys(("packed_bytes", "row_norm_bytes", "kept_bytes"), 0)
        with safe_open(path, "pt") as file:
            for name in filter(re.compile(r"model\.diffusion").match, file.keys()):
                tensor = file.get_tensor(name)
                category = (
                    "packed" if tensor.dtype == torch.uint8 else "row_norm" if name.endswith("_norms") else "kept"
                )
                sizes[f"{category}_bytes"] += tensor.nbytes
        assert sizes.items() <= SDXL_EXPORT.items() <= report["components"]["diffusion"].items()
        assert path.stat().st_size == report["file_bytes"]
        assert max(tensor_report["error"] for tensor_report in report["tensors"].values()) < 0.19
        plan = sdcli.expect_success("-m", path, *tiny.QUICK_ARGUMENTS, "--json").json["plan"]
        assert plan["components"]["diffusion"]["bytes"] < 1.01 * sum(sizes.values())
    finally:
        source.unlink(missing_ok=True)
        path.unlink(missing_ok=True)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_orbit_file_decodes_as_documented(convert, wide_sdxl, bits):
    report, tensors = (
        convert("a.safetensors", "-m", wide_sdxl, "--type", f"orbit_w{bits}a8"),
        load_file("a.safetensors"),
    )
    with safe_open("a.safetensors", "pt") as file:
        layers = json.loads(file.metadata()["_quantization_metadata"])["layers"]
    assert {f"{name}.weight" for name in layers} == list_orbit_tensors(report)
    assert layers[FEED_FORWARD_WEIGHT.removesuffix(".weight")] == {"format": f"orbit_w{bits}a8", "version": 1}
    stream = np.unpackbits(tensors[FEED_FORWARD_WEIGHT].numpy(), axis=1, bitorder="little")
    codes = stream.reshape(len(stream), 256, bits) @ (1 << np.arange(bits))
    rotated = tensors[f"orbitquant.codebook.256.{bits}"][codes] * tensors[f"{FEED_FORWARD_WEIGHT}_norms"][:, None]
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 8) / 16
    signed_permutation = tensors["orbitquant.rotation.256"]
    weight = torch.empty_like(rotated)
    weight[:, signed_permutation.abs() - 1] = rotated @ hadamard * signed_permutation.sign()
    assert compute_relative_error(weight, load_file(wide_sdxl)[FEED_FORWARD_WEIGHT]) == pytest.approx(
        report["tensors"][FEED_FORWARD_WEIGHT]["error"], rel=1e-3
    )
    assert report["tensors"][FEED_FORWARD_WEIGHT]["error"] < 1.8 * 2.0**-bits


@pytest.mark.parametrize(
    ("old", "new", "expected_message"), [(": 1}", ": 2}", "format version 2"), ("w4a4", "w3a4", "damaged")]
)
def test_unknown_version_or_inconsistent_description_is_rejected(sdcli, convert, wide_sdxl, old, new, expected_message):
    convert("a.safetensors", "-m", wide_sdxl, "--type", "orbit_w4a4")
    header, rest = Path("a.safetensors").read_bytes().split(b'"dtype"', 1)
    Path("a.safetensors").write_bytes(header.replace(old.encode(), new.encode()) + b'"dtype"' + rest)
    assert expected_message in sdcli.expect_failure("-m", "a.safetensors", *tiny.QUICK_ARGUMENTS)


def test_psnr_increases_with_bit_width(sdcli, wide_sdxl):
    reference = sdcli.render_image("-m", wide_sdxl)
    psnr_values = [
        compute_psnr(sdcli.render_image("-m", wide_sdxl, "--type", f"orbit_{bits}"), reference)
        for bits in ("w2a4", "w4a4", "w4a16", "w8a8")
    ]
    assert psnr_values == sorted(set(psnr_values)) and psnr_values[-1] > 45


def test_modulation_layers_use_a16_and_standalone_encoder_is_quantized(sdcli, convert, flow):
    directory, short_text_flags = flow("flux1-dev")[1], ("--model-args", "text_length=16")
    report = convert("a.safetensors", "-m", directory, "--type", "orbit_w3a4", "--convert-name")
    block = "model.diffusion_model.double_blocks.0."
    types = [report["tensors"][f"{block}{layer}.weight"]["type"] for layer in ("img_attn.qkv", "img_mod.lin")]
    assert types == ["ORBIT_W3A4", "ORBIT_W4A16"] and not report["components"]["te"]["quantized_tensors"]
    load_time_image = sdcli.render_image("-m", directory, "--type", "orbit_w3a4", *short_text_flags)
    assert compute_psnr(sdcli.render_image("-m", "a.safetensors", *short_text_flags), load_time_image) == math.inf
    assert list_orbit_tensors(
        convert("t5.safetensors", "--t5xxl", directory / "text_encoder_2", "--type", "orbit_w8a16")
    )
    quantized_encoder_image = sdcli.render_image("-m", directory, "--t5xxl", "t5.safetensors", *short_text_flags)
    assert 35 < compute_psnr(quantized_encoder_image, sdcli.render_image("-m", directory, *short_text_flags)) < math.inf


def test_orbit_model_stays_quantized_streams_and_accepts_other_activation_bits(sdcli, convert, wide_sdxl):
    convert("a.safetensors", "-m", wide_sdxl, "--type", "orbit_w4a4")
    plans = [
        sdcli.expect_success("-m", path, "--dry-run", "--json").json["components"]
        for path in ("a.safetensors", wide_sdxl)
    ]
    assert plans[0]["diffusion"]["bytes"] < 0.8 * plans[1]["diffusion"]["bytes"]
    resident = sdcli.render_image("-m", "a.safetensors")
    assert compute_psnr(sdcli.render_image("-m", "a.safetensors", "--params-backend", "disk"), resident) == math.inf
    a16_flags = "--type", "orbit_w4a16"
    assert (
        compute_psnr(
            sdcli.render_image("-m", "a.safetensors", *a16_flags), sdcli.render_image("-m", wide_sdxl, *a16_flags)
        )
        == math.inf
    )


@pytest.mark.parametrize(
    "flags", [("--offload-to-cpu",), ("--backend", "diffusion=cuda0&cuda1", "--split-mode", "row")]
)
def test_orbit_model_with_lora_matches_cpu_when_streamed_or_split_across_gpus(sdcli, convert, wide_sdxl, flags):
    stem = "lora_unet_middle_block_1_transformer_blocks_0_ff_net_2"
    save_file(
        {f"{stem}.lora_up.weight": torch.randn(64, 2), f"{stem}.lora_down.weight": torch.randn(2, 256)},
        "style.safetensors",
    )
    convert("a.safetensors", "-m", wide_sdxl, "--type", "orbit_w3a16")
    model, lora = ("-m", "a.safetensors", "--dtype", "f32"), ("-p", "a cat<lora:style:1>")
    expected, simulation = sdcli.render_image(*model, *lora), Simulation(tiny.GIB, tiny.GIB)
    with simulation:
        actual = sdcli.render_image(*model, *lora, *flags, machine=simulation.machine)
    assert compute_psnr(sdcli.render_image(*model), expected) < 45 < 55 < compute_psnr(actual, expected)


def test_fused_weight_with_mixed_orbit_and_plain_rows_is_unrotated(sdcli, wide_sdxl):
    mixed = sdcli.render_image("-m", wide_sdxl, "--tensor-type-rules", r"attn1\.to_q\.=orbit_w8a4")
    assert 45 < compute_psnr(mixed, sdcli.render_image("-m", wide_sdxl)) < math.inf


@pytest.mark.parametrize("kernels", [Kernels, CpuKernels])
@pytest.mark.parametrize("is_dora", [False, True])
def test_lora_is_applied_to_unrotated_input(convert, wide_sdxl, monkeypatch, kernels, is_dora):
    monkeypatch.setattr("sdcli.kernels.cpu.backend.WEIGHT_CHUNK_ELEMENTS", 64 * 50)
    stem = "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_"
    shapes = {"lora_up.weight": (64, 3), "lora_down.weight": (3, 64)} | ({"dora_scale": (64, 1)} if is_dora else {})
    save_file(
        {f"{stem}{projection}.{name}": torch.rand(shape) for projection in "kv" for name, shape in shapes.items()},
        "style.safetensors",
    )
    convert("a.safetensors", "-m", wide_sdxl, "--type", "orbit_w3a4")
    plain = recognize_model(ModelOptions(model="a.safetensors"))
    models = plain, attach_loras(plain, [LoraTag("style", 0.7)], AdapterOptions())
    tensors = [
        model.parts["diffusion_model"].tensors["middle_block.1.transformer_blocks.0.attn1.to_qkv.weight"]
        for model in models
    ]
    base_weight, patched_weight = (read_into(torch.empty(192, 64), tensor) for tensor in tensors)
    layout_entry, x = make_weight_entry("", tensors[1], get_compute_format("f32")), torch.randn(2, 5, 64)
    buffer, kernels = (
        read_entry(torch.empty(layout_entry.nbytes, dtype=torch.uint8), layout_entry),
        kernels(torch.float32),
    )
    actual = kernels.linear(x, AffineParameters(RotatedWeight(layout_entry, lambda: buffer, kernels), None))
    quantized_input = orbit.unrotate_rows(orbit.transform_activations(x.view(-1, 64), 4)).view(x.shape)
    assert (patched_weight - base_weight).norm() > 0.1 * base_weight.norm()
    torch.testing.assert_close(
        actual, quantized_input @ base_weight.T + x @ (patched_weight - base_weight).T, rtol=1e-4, atol=1e-4
    )
