"""Unsupported networks are rejected under their own names."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from sdcli.families.detection import identify_tensors
from sdcli.families.wan.config import WanConfig
from tests import published
from tests.published import build_original_shapes, read_manifest
from tests.tiny import write_sparse

TITLES_BY_MANIFEST = {
    r"anima-(base|turbo)": "Anima",
    r"ernie-image-diffusers": "ERNIE-Image",
    r"flux3": "FLUX.3",
    r"hidream": "HiDream-O1",
    r"ideogram": "Ideogram 4 or 4.6",
    r".*qwen3vl": "Qwen3-VL",
    r".*qwen35": "Qwen3.5",
    r"krea2": "Krea 2",
    r"ltx25-gemma4": "Gemma 4",
    r"minimax-h3-image": "MiniMax-H3-Image",
    r"minimax-h3": "MiniMax-H3",
    r"moss-image-dit": "MOSS-Image",
    r"qwen-image-21": "Qwen-Image 2.1",
    r"controlnet-z-image": "Z-Image",
}
WAN = dict(WanConfig(1536, 8960, 2).iter_tensor_shapes())


@pytest.fixture(autouse=True)
def remove_sparse_files():
    yield
    for path in Path().glob("*.safetensors"):
        path.unlink()


def test_exactly_the_unsupported_manifests_are_rejected_under_their_own_names(sdcli, shared):
    rejected_count = 0
    for path in sorted((shared / "manifests").glob("*.json.gz")):
        name = path.name.removesuffix(".json.gz")
        shapes = {key: tuple(shape or ()) for key, shape in read_manifest(shared, name).items()}
        title = next((title for pattern, title in TITLES_BY_MANIFEST.items() if re.match(pattern, name)), None)
        assert identify_tensors(shapes).unsupported_title == title, name
        if title:
            model = write_sparse("model.safetensors", shapes)
            report = sdcli.expect_success("-M", "inspect", "-m", model, "--json").json
            assert not report["runnable"] and title in report["obstacle"] and report["command"] is None, name
            assert re.search(rf"{title}\)?, which is not supported", sdcli.expect_failure("-m", model, "--dry-run")), (
                name
            )
            rejected_count += 1
    assert rejected_count >= 35


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize(
    ("title", "base", "extra_tensors"),
    [
        ("Wan 2.2 S2V", WAN, {"casual_audio_encoder.encoder.final_linear.weight": [8, 8]}),
        ("Wan Animate", WAN, {"face_adapter.fuser_blocks.0.k_norm.weight": [8]}),
        ("Chroma Radiance", published.CHROMA, {"nerf_blocks.0.norm.scale": [64]}),
        ("Flex.2", published.FLUX1, {"img_in.weight": [3072, 196]}),
        ("Step1X-Edit", published.FLUX1, {"connector.S.input_embedder.weight": [8, 8]}),
        ("Qwen-Image-Layered", published.QWEN_IMAGE, {"time_text_embed.addition_t_embedding.weight": [2, 3072]}),
        ("Mage-Flow", published.QWEN_IMAGE, {"txt_norm.weight": [2560]}),
        ("Lumina 2", replace(published.Z_IMAGE, hidden_size=2304), {}),
        ("Ming-Image", published.Z_IMAGE, {"__ming_image__": [0]}),
    ],
)
def test_a_variant_with_every_tensor_of_a_supported_denoiser_is_rejected(sdcli, title, base, extra_tensors, prefix):
    shapes = (base if base is WAN else build_original_shapes(base)) | extra_tensors
    model = write_sparse("model.safetensors", {prefix + name: shape for name, shape in shapes.items()})
    assert f"a denoiser for {title}, which is not supported" in sdcli.expect_failure(
        "--diffusion-model", model, "--dry-run"
    )


def test_an_unknown_variant_is_not_reported_as_a_supported_model(sdcli):
    model = write_sparse(
        "model.safetensors", {f"transformer_blocks.{index}.img_mod.1.weight": [8, 8] for index in range(3)}
    )
    assert "resembles a denoiser for Qwen-Image, but" in sdcli.expect_failure("-m", model)


def test_a_lora_for_an_unsupported_family_is_identified():
    assert (
        identify_tensors({"transformer_blocks.0.img_mlp.gate_up.lora_A.weight": (4, 4096)}).family == "qwen-image-2.1"
    )
    assert identify_tensors({"lora_unet_blocks_0_cross_attn_output_proj.lora_down.weight": (4, 2048)}).family == "anima"


@pytest.mark.parametrize("evidence", ["vision tower", "tensor prefix", "file name", "configuration"])
def test_qwen3_vl_is_not_accepted_as_qwen3(sdcli, shared, evidence):
    shapes = read_manifest(shared, "flux2-klein-4b-diffusers-qwen3")
    if evidence == "vision tower":
        shapes = read_manifest(shared, "qwen3vl-4b")
    if evidence == "tensor prefix":
        shapes = {name.replace("model.", "model.language_model."): shape for name, shape in shapes.items()}
    if evidence == "configuration":
        Path("llm.config.json").write_text('{"model_type": "qwen3_vl_text"}')
    llm = write_sparse("Qwen3-VL-4B.safetensors" if evidence == "file name" else "llm.safetensors", shapes)
    model = write_sparse("model.safetensors", build_original_shapes(published.Z_IMAGE))
    vae = write_sparse("ae.safetensors", build_original_shapes(published.AE))
    error = sdcli.expect_failure("-m", model, "--llm", llm, "--vae", vae, "--dry-run")
    assert f"--llm: {llm} is a text encoder (Qwen3-VL), which is not supported" in error
