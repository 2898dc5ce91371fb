"""Converted files, as the gguf and safetensors packages read them, and the images that they generate."""

import math
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from dev.compare import compute_psnr
from tests import tiny

FEED_FORWARD_WEIGHT = "model.diffusion_model.middle_block.1.transformer_blocks.0.ff.net.2.weight"
BLOCK_TYPES = ("q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K")


def read_gguf(path):
    """Return each tensor's type name and dequantized values, keyed by name."""
    tensors = {}
    for entry in gguf.GGUFReader(path).tensors:
        values = torch.tensor(gguf.quants.dequantize(entry.data, entry.tensor_type))
        tensors[entry.name] = entry.tensor_type.name, values.view(entry.shape.tolist()[::-1])
    return tensors


def compute_relative_error(values, source):
    return float((values.float() - source.float()).norm() / source.float().norm())


@pytest.mark.parametrize("type_name", ["f32", "bf16", *BLOCK_TYPES])
def test_gguf_matches_its_report(convert, wide_sdxl, type_name):
    report, source = convert("a.gguf", "-m", wide_sdxl, "--type", type_name, "-t", 2), load_file(wide_sdxl)
    written = read_gguf("a.gguf")
    assert written.keys() == source.keys() == report["tensors"].keys()
    assert report["file_bytes"] == Path("a.gguf").stat().st_size
    assert written[FEED_FORWARD_WEIGHT][0] == type_name.upper()
    for name, (stored_type, values) in written.items():
        assert values.shape == source[name].shape and stored_type == report["tensors"][name]["type"]
        assert report["tensors"][name]["error"] == pytest.approx(compute_relative_error(values, source[name]), rel=1e-3)
        if (
            values.ndim == 1
            or "time_embed" in name
            or "embedding" in name
            or (values.ndim == 4 and type_name[0] == "q")
        ):
            assert stored_type == "F16"
    errors = {name: entry["error"] for name, entry in report["tensors"].items() if entry["error"]}
    assert report["worst"] == sorted(errors, key=errors.get, reverse=True)[:5]
    assert max(errors.values(), default=0) < 1.5 * 2.0 ** -(int(type_name[1]) if type_name[0] == "q" else 8)


@pytest.mark.parametrize("name", ["q8_0.gguf", "q4_K.gguf", "f8_e4m3.safetensors", "orbit_w3a4.safetensors"])
def test_converted_file_matches_load_time_quantization(sdcli, convert, wide_sdxl, name):
    # At load, 1x1 convolutions are quantized too, as matrices.
    flags = "--type", Path(name).stem, "--tensor-type-rules", "skip_conn|first_stage|text_projection=f16"
    convert(name, "-m", wide_sdxl, *flags)
    converted = sdcli.render_image("-m", name)
    assert compute_psnr(converted, sdcli.render_image("-m", wide_sdxl, *flags)) == math.inf
    assert 15 < compute_psnr(converted, sdcli.render_image("-m", wide_sdxl)) < math.inf


def test_quantized_transposed_matrix_is_read_transposed(sdcli, convert, wide_sdxl):
    convert("a.gguf", "-m", wide_sdxl, "--tensor-type-rules", "text_projection=q8_0")
    convert("b.safetensors", "-m", "a.gguf")
    assert compute_psnr(sdcli.render_image("-m", "a.gguf"), sdcli.render_image("-m", "b.safetensors")) > 60


def test_scaled_fp8_has_one_scale_for_each_weight(convert, wide_sdxl):
    report, source = convert("a.safetensors", "-m", wide_sdxl, "--type", "f8_e4m3"), load_file(wide_sdxl)
    written = load_file("a.safetensors")
    weight, scale = written[FEED_FORWARD_WEIGHT], written[f"{FEED_FORWARD_WEIGHT}_scale"]
    assert (weight.dtype, scale.shape) == (torch.float8_e4m3fn, ()) and 224 <= weight.float().abs().max() <= 448
    assert report["tensors"][FEED_FORWARD_WEIGHT]["error"] == pytest.approx(
        compute_relative_error(weight.float() * scale, source[FEED_FORWARD_WEIGHT]), rel=1e-3
    )
    assert report["tensors"][FEED_FORWARD_WEIGHT]["error"] < 0.03


@pytest.mark.parametrize("name", ["q4_K.gguf", "f8_e4m3.safetensors", "orbit_w3a4.safetensors"])
def test_bytes_are_copied_without_type_flag(convert, wide_sdxl, name):
    first_report = convert(name, "-m", wide_sdxl, "--type", Path(name).stem)
    second_report = convert(f"again-{name}", "-m", name)
    assert not second_report["worst"] and not second_report["warnings"]
    data_bytes = sum(entry["bytes"] for entry in first_report["tensors"].values())
    assert Path(name).read_bytes()[-data_bytes:] == Path(f"again-{name}").read_bytes()[-data_bytes:]


def test_format_unsupported_by_container_is_dequantized_to_f16(sdcli, convert, wide_sdxl):
    convert("a.safetensors", "-m", wide_sdxl, "--type", "orbit_w4a16")
    assert "ORBIT_W4A16" in convert("b.gguf", "-m", "a.safetensors")["warnings"][0]
    assert read_gguf("b.gguf")[FEED_FORWARD_WEIGHT][0] == "F16"
    assert compute_psnr(sdcli.render_image("-m", "a.safetensors"), sdcli.render_image("-m", "b.gguf")) > 50


def test_first_matching_rule_applies_and_unused_rule_warns(convert, wide_sdxl):
    rules = r"ff\.net\.2=f32,ff\.net=q4_1,^vae\.=bf16,time_embed=q4_0"
    report = convert("a.gguf", "-m", wide_sdxl, "--vae", wide_sdxl, "--type", "q8_0", "--tensor-type-rules", rules)
    types = [
        report["tensors"][FEED_FORWARD_WEIGHT.replace("ff.net.2", layer)]["type"]
        for layer in ("ff.net.2", "ff.net.0.proj", "attn1.to_q")
    ]
    assert types == ["F32", "Q4_1", "Q8_0"]
    assert [warning.split("'")[1] for warning in sorted(report["warnings"])] == [r"^vae\.", "time_embed"]


def test_unknown_file_with_arbitrary_shapes_round_trips(convert):
    shapes = {"a.weight": (3, 64), "odd.weight": (4, 33), "time.weight": (2, 3, 4, 5, 6), "alpha": (), "v_pred": (0,)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    save_file({**tensors, "model_ema.a": torch.ones(2), "mask": torch.ones(2).bool()}, "some.safetensors")
    assert not convert("a.gguf", "-m", "some.safetensors", "--type", "q8_0")["warnings"]
    stored_tensors = {
        entry.name: (entry.tensor_type.name, entry.shape.tolist()) for entry in gguf.GGUFReader("a.gguf").tensors
    }
    assert stored_tensors["a.weight"] == ("Q8_0", [64, 3]) and stored_tensors["time.weight"] == ("F32", [6, 5, 4, 6])
    convert("b.safetensors", "-m", "a.gguf", "--type", "f32")
    round_trip = load_file("b.safetensors")
    assert round_trip.pop("mask").tolist() == [1, 1]
    assert round_trip.keys() == shapes.keys()
    assert torch.equal(round_trip["time.weight"], tensors["time.weight"]) and round_trip["alpha"] == tensors["alpha"]


def test_output_does_not_depend_on_chunk_size_or_thread_count(convert, wide_sdxl, monkeypatch):
    for name in ("q4_K.gguf", "f8_e4m3.safetensors"):
        convert(name, "-m", wide_sdxl, "--type", Path(name).stem, "-t", 1)
        with monkeypatch.context() as patch:
            patch.setattr("sdcli.runtime.tensor_reading.ENCODING_CHUNK_ELEMENTS", 3000)
            patch.setattr("sdcli.conversion.writer.READ_CHUNK_BYTES", 100_000)
            convert(f"parts-{name}", "-m", wide_sdxl, "--type", Path(name).stem, "-t", 3)
        assert Path(name).read_bytes() == Path(f"parts-{name}").read_bytes()


def test_non_finite_source_warns_and_overflow_is_an_error(sdcli, convert, wide_sdxl):
    nan_model = tiny.write_modified_copy(
        wide_sdxl, Path("nan.safetensors"), lambda tensors: tensors[FEED_FORWARD_WEIGHT][0].fill_(math.nan)
    )
    report = convert("a.gguf", "-m", nan_model, "--type", "q8_0")
    assert report["tensors"][FEED_FORWARD_WEIGHT]["error"] is None and FEED_FORWARD_WEIGHT in report["warnings"][0]
    save_file({"a.weight": torch.full((2, 2), 1e6)}, "large.safetensors")
    assert "too large for F16" in sdcli.expect_failure("-M", "convert", "-m", "large.safetensors", "--type", "f16")
