"""Tests of quantized files against the same weights dequantized by other libraries."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dev.compare import compute_psnr, load_pixels
from tests import layouts, published, stored, tiny
from tests.input_images import write_test_image
from tests.sim.gpu import Simulation

DENOISER_FLAG, IDENTICAL, MIN_PSNR = "--diffusion-model", float("inf"), 65
QUICK_FLAGS = ("--model-args", "text_length=16", "--cfg-scale", 1)
LAYER = "double_blocks.0.img_attn.qkv"


@pytest.fixture(scope="module")
def split_files(flow, tmp_path_factory):
    paths_by_model = {}

    def get_files(name):
        if name not in paths_by_model:
            paths_by_model[name] = layouts.write_split_files(flow(name)[1], tmp_path_factory.mktemp(name))
        return dict(paths_by_model[name])

    return get_files


def format_arguments(files):
    return (*(argument for pair in files.items() for argument in pair), *QUICK_FLAGS)


def prepare_variant_path(source, name):
    """Copy the sidecar config of `source`, and return the path for a variant with the prefix `name`."""
    shutil.copy(tiny.get_sidecar_path(source), tiny.get_sidecar_path(path := Path(f"{name}-{source.name}")))
    return path


def write_unquantized(source, values):
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in values.items()},
        path := prepare_variant_path(source, "plain"),
    )
    return path


def quantize_files(files, writers):
    """Return `files` with the parts in `writers` quantized, and with those parts dequantized again."""
    quantized, expected = dict(files), dict(files)
    for flag, write in writers.items():
        quantized[flag] = prepare_variant_path(files[flag], "packed")
        expected[flag] = write_unquantized(files[flag], write(quantized[flag], load_file(files[flag])))
    return quantized, expected


def assert_same_image(sdcli, quantized, expected, *extra_flags):
    resident = sdcli.render_image(*format_arguments(quantized), *extra_flags)
    assert load_pixels(resident).std() > 10
    assert compute_psnr(resident, sdcli.render_image(*format_arguments(expected), *extra_flags)) > MIN_PSNR
    assert (
        compute_psnr(
            sdcli.render_image(*format_arguments(quantized), *extra_flags, "--params-backend", "disk"), resident
        )
        == IDENTICAL
    )
    return resident


SAFETENSORS_WRITERS = {
    "unscaled-fp8": stored.write_unscaled_fp8,
    "fp8-scale_weight": stored.write_legacy_scaled_fp8,
    "fp8-weight_scale": stored.write_comfy_quant_fp8,
    "fp8-in-header": stored.write_header_described_fp8,
    "int8": stored.write_int8,
    "int8-convrot": stored.write_rotated_int8,
    "int8-bitsandbytes": stored.write_bnb_int8,
    "nf4": stored.write_nf4,
    "nf4-nested": partial(stored.write_nf4, nested=True),
}


@pytest.mark.parametrize("format_name", SAFETENSORS_WRITERS)
def test_quantized_denoiser_and_text_encoder_match_dequantized_weights(sdcli, split_files, format_name):
    quantized, expected = quantize_files(
        split_files("flux1-dev"), dict.fromkeys((DENOISER_FLAG, "--t5xxl"), SAFETENSORS_WRITERS[format_name])
    )
    resident = assert_same_image(sdcli, quantized, expected)
    if "nf4" in format_name or "convrot" in format_name:
        return  # their lookup tables are cached by torch device, which is the CPU for a simulated GPU
    with Simulation(tiny.GIB, tiny.GIB) as simulation:
        placement = ("--backend", "cuda0&cuda1", "--split-mode", "row", "--offload-to-cpu", "--dtype", "f32")
        assert (
            compute_psnr(
                sdcli.render_image(*format_arguments(quantized), *placement, machine=simulation.machine), resident
            )
            > 50
        )


@pytest.mark.parametrize("write", [stored.write_legacy_scaled_fp8, stored.write_nf4, stored.write_city96_gguf])
def test_quantized_denoiser_in_diffusers_layout_matches_dequantized_weights(sdcli, flow, split_files, write):
    """The pieces of a fused layer have separate scales, and the halves of the last modulation are swapped."""
    files, source = (
        split_files("flux1-dev"),
        flow("flux1-dev")[1] / "transformer" / "diffusion_pytorch_model.safetensors",
    )
    files[DENOISER_FLAG] = write_unquantized(files[DENOISER_FLAG], load_file(source))
    assert_same_image(sdcli, *quantize_files(files, {DENOISER_FLAG: write}))


@pytest.mark.parametrize("name", ["flux1-dev", "sd3.5", "z-image-turbo"])
def test_city96_gguf_matches_dequantized_weights(sdcli, split_files, name):
    assert_same_image(sdcli, *quantize_files(split_files(name), {DENOISER_FLAG: stored.write_city96_gguf}))


def test_gguf_orig_shape_with_another_element_count_is_rejected(sdcli):
    keys = {"comfy.gguf.orig_shape.img_in.weight": [6, 64]}
    stored.write_gguf("a.gguf", {"img_in.weight": torch.ones(2, 256)}, lambda _: "Q8_0", "flux", keys)
    assert "img_in.weight is stored as [2, 256], but declared as [6, 64]" in sdcli.expect_failure("-m", "a.gguf")


def test_truncated_gguf_is_rejected(sdcli, split_files):
    stored.write_city96_gguf(path := Path("a.gguf"), load_file(split_files("flux1-dev")[DENOISER_FLAG]))
    content = path.read_bytes()
    path.write_bytes(content[:-64])
    assert f"incomplete: {len(content) - 64:,} of {len(content):,} bytes" in sdcli.expect_failure("-m", path)


@pytest.mark.parametrize("name", ["sd3.5", "z-image-turbo", "qwen-image-edit"])
def test_sd_cli_gguf_matches_dequantized_weights(sdcli, split_files, name):
    files, extra_flags = split_files(name), ()
    prefixes = {DENOISER_FLAG: "model.diffusion_model.", "--vae": "vae.", "--t5xxl": "text_encoders.t5xxl.transformer."}
    if name == "qwen-image-edit":
        write_test_image("a.png", 64, 64)
        extra_flags = "-r", "a.png", "--ref-image-args", "vae_input_max_pixels=4096"
    writers = {flag: partial(stored.write_sd_cli_gguf, prefix=prefixes.get(flag, "")) for flag in files}
    assert_same_image(sdcli, *quantize_files(files, writers), *extra_flags)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("chroma", "t5encoder"), ("flux2-klein", "qwen3"), ("flux2-dev", "llama"), ("flux2-dev", "mistral3")],
)
def test_llama_cpp_gguf_matches_dequantized_weights(sdcli, flow, split_files, name, architecture):
    files, config = split_files(name), flow(name)[0].text_encoder.config.get_text_config()
    flag = "--t5xxl" if name == "chroma" else "--llm"
    values = stored.write_llama_cpp_gguf("te.gguf", load_file(files[flag]), architecture, config)
    assert_same_image(sdcli, files | {flag: "te.gguf"}, files | {flag: write_unquantized(files[flag], values)})


def test_llama_cpp_gguf_with_mmproj_matches_dequantized_weights(sdcli, flow, split_files):
    files, config = split_files("qwen-image-edit"), flow("qwen-image-edit")[0].text_encoder.config
    values = stored.write_llama_cpp_gguf("te.gguf", load_file(files["--llm"]), "qwen2vl", config.text_config)
    values |= stored.write_mmproj_gguf("mmproj.gguf", values, config.vision_config)
    write_test_image("a.png", 150, 100)
    edit, quantized = ("-r", "a.png", "--ref-image-args", "vae_input_max_pixels=25600"), files | {"--llm": "te.gguf"}
    assert "--llm_vision" in sdcli.expect_failure(*format_arguments(quantized), *edit)
    expected = files | {"--llm": write_unquantized(files["--llm"], values)}
    assert_same_image(sdcli, quantized | {"--llm_vision": "mmproj.gguf"}, expected, *edit)
    assert "vision tower" in sdcli.expect_failure(*format_arguments(files | {"--llm": "mmproj.gguf"}))


def test_type_and_tensor_type_rules_quantize_the_matching_weights(sdcli, split_files):
    """The first matching rule applies. The denoiser's input and output layers always keep their type."""
    files = split_files("flux1-dev")
    gguf_types = {
        name: "Q4_0" if "img_attn" in name else "F16" if "double" in name else "Q8_0"
        for name in load_file(files[DENOISER_FLAG])
    }

    def round_trip_blocks(_, tensors):
        block_weight_names = (name for name, tensor in tensors.items() if "_blocks" in name and tensor.ndim == 2)
        return tensors | {name: stored.round_trip_gguf(tensors[name], gguf_types[name]) for name in block_weight_names}

    expected = sdcli.render_image(*format_arguments(quantize_files(files, {DENOISER_FLAG: round_trip_blocks})[1]))
    rules = r"^text_enc|^first_stage|^cond_stage=f32,img_attn=q4_0,^model\.diffusion_model\.double=f16"
    arguments = (*format_arguments(files), "--type", "q8_0", "--tensor-type-rules", rules)
    resident = sdcli.render_image(*arguments)
    assert (
        compute_psnr(resident, expected)
        > MIN_PSNR
        > compute_psnr(resident, sdcli.render_image(*format_arguments(files)))
    )
    assert compute_psnr(sdcli.render_image(*arguments, "--params-backend", "disk"), resident) == IDENTICAL
    assert (
        "matches no weight"
        in sdcli.expect_success(*format_arguments(files), "--tensor-type-rules", "absent=q8_0", "--dry-run").err
    )


def make_comfy_quant_tensors(**description):
    return {"weight_scale": torch.ones(()), "comfy_quant": stored.encode_description(**description)}


@pytest.mark.parametrize(
    ("dtype", "auxiliary_tensors", "expected_message"),
    [
        (torch.uint8, make_comfy_quant_tensors(format="nvfp4"), "nvfp4"),
        (torch.float8_e4m3fn, make_comfy_quant_tensors(format="mxfp8"), "mxfp8"),
        (torch.float8_e4m3fn, {"comfy_quant": stored.encode_description(format="float8_e4m3fn")}, "without its scale"),
        (torch.float8_e4m3fn, {"weight_scale_inv": torch.ones(3, 1)}, "weight_scale_inv"),
        (torch.float8_e4m3fn, {"weight_scale": torch.ones(3, 2)}, "scales of shape [3, 2]"),
        (torch.float8_e4m3fn, {"weight_zero_point": torch.ones(1)}, "weight_zero_point"),
        (torch.int8, make_comfy_quant_tensors(format="int8_tensorwise", convrot=True, convrot_groupsize=32), "convrot"),
        (torch.int8, {}, "I8"),
        (torch.uint8, {"weight_scale": torch.ones(())}, "U8"),
    ],
)
def test_unknown_quantization_is_rejected_by_name(sdcli, split_files, dtype, auxiliary_tensors, expected_message):
    def quantize_layer(tensors):
        tensors[f"{LAYER}.weight"] = tensors[f"{LAYER}.weight"].to(dtype)
        tensors |= {f"{LAYER}.{suffix}": tensor for suffix, tensor in auxiliary_tensors.items()}

    files = split_files("flux1-dev")
    files[DENOISER_FLAG] = tiny.write_modified_copy(files[DENOISER_FLAG], Path("a.safetensors"), quantize_layer)
    assert expected_message in sdcli.expect_failure(*format_arguments(files), "--dry-run")


def test_fp4_nunchaku_and_unknown_gguf_types_are_rejected_by_name(sdcli, split_files):
    files = split_files("flux1-dev")
    assert "bitsandbytes__fp4" in sdcli.expect_failure(
        *format_arguments(quantize_files(files, {DENOISER_FLAG: partial(stored.write_nf4, quant_type="fp4")})[0])
    )

    def convert_to_nunchaku(tensors):
        for name in [name for name in tensors if "_blocks" in name and tensors[name].ndim == 2]:
            tensors[name.replace(".weight", ".qweight")] = tensors.pop(name).to(torch.int8)

    assert "qweight" in sdcli.expect_failure(
        "-m", tiny.write_modified_copy(files[DENOISER_FLAG], Path("svdq.safetensors"), convert_to_nunchaku)
    )
    stored.write_gguf(path := Path("a.gguf"), load_file(files[DENOISER_FLAG]), lambda _: "F32")
    content = bytearray(path.read_bytes())
    content[content.index(name := f"{LAYER}.weight".encode()) + len(name) + 4 + 2 * 8] = 99
    path.write_bytes(content)
    assert "quantized as type 99" in sdcli.expect_failure("-m", path)


def test_fp8_weights_are_planned_at_their_stored_size(sdcli):
    files = published.write_flux1(Path(), "F8_E4M3")
    plan, size = (
        sdcli.expect_success(*format_arguments(files), "--dry-run", "--json").json,
        files[DENOISER_FLAG].stat().st_size,
    )
    for path in files.values():
        path.unlink()
    assert 1 <= plan["components"]["diffusion"]["resident_bytes"] / size < 1.01
