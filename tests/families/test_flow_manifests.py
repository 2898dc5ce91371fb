"""The transformer families' published files, as sparse ones: each is recognized, and every tensor is used."""

import re
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest

from dev import synth
from sdcli.errors import SdcliError
from sdcli.families.model_loader import recognize_model
from sdcli.options.models import ModelOptions
from tests import published
from tests.published import (
    AE,
    SD3,
    SD35_LARGE,
    build_clip_shapes,
    build_module_shapes,
    build_original_shapes,
    compute_fingerprint,
    read_manifest,
)
from tests.tiny import write_sparse

CLIP_G = synth.FULL_SIZE["sdxl"][synth.XL_CLIP_G]


def build_sd3_shapes(config):
    shapes = build_original_shapes(config, synth.UNET) | build_original_shapes(AE, synth.VAE)
    return (
        shapes
        | build_clip_shapes(synth.CLIP_L, "text_encoders.clip_l.transformer.")
        | build_clip_shapes(CLIP_G, "text_encoders.clip_g.transformer.")
    )


def build_sd35_diffusers_shapes():
    sizes = {"num_layers": 38, "num_attention_heads": 38, "caption_projection_dim": 2432, "pos_embed_max_size": 192}
    return build_module_shapes(diffusers.SD3Transformer2DModel, qk_norm="rms_norm", **sizes)


def build_flux1_all_in_one_shapes():
    shapes = build_original_shapes(published.FLUX1, synth.UNET) | build_original_shapes(AE, "vae.")
    shapes |= build_clip_shapes(replace(synth.CLIP_L, projection_dim=768), "text_encoders.clip_l.transformer.")
    shapes |= published.build_t5_xxl_shapes("text_encoders.t5xxl.transformer.")
    del shapes["text_encoders.t5xxl.transformer.encoder.embed_tokens.weight"]
    return shapes | {f"text_encoders.{name}.logit_scale": [] for name in ("clip_l", "t5xxl")}


SHAPES_WITH_FINGERPRINTS = {
    "flux1-fill": (
        "f876d2a6fb247fb7da0f84fc7fb8a823",
        lambda: build_original_shapes(replace(published.FLUX1, in_dim=384)),
    ),
    "ae": ("21ea55f476dfc4fd135587abb59dfe5d", lambda: build_original_shapes(AE)),
    "wan-vae": ("ccc42284ea13e1ad04693284c7a09be6", lambda: build_original_shapes(published.WAN_VAE)),
    "flux2-dev": ("d38e1d5c5aec3b0a11e79327ac6e3b0f", lambda: build_module_shapes(diffusers.Flux2Transformer2DModel)),
    "mistral": ("28fca3d8e5bf2a2d1271748a773f6757", published.build_mistral_small_shapes),
    "sd3-clips": ("1e0c39ec176b9007c05f76d52b554a4d", lambda: build_sd3_shapes(SD3)),
    "sd3-clips-t5": (
        "d9e0290829ba8d98e28e1a2b1407db4a",
        lambda: build_sd3_shapes(SD3) | published.build_t5_xxl_shapes("text_encoders.t5xxl.transformer."),
    ),
}
# Their manifests have only names.
SHAPES_WITH_NAME_MANIFESTS = {
    "sd3-medium-all-in-one-names": lambda: build_sd3_shapes(SD3),
    "sd35-large-all-in-one-names": lambda: build_sd3_shapes(SD35_LARGE),
    "sd35-large-diffusers-dit-names": build_sd35_diffusers_shapes,
    "chroma-diffusers-dit-names": lambda: build_module_shapes(diffusers.ChromaTransformer2DModel),
    "flux1-dev-all-in-one-names": build_flux1_all_in_one_shapes,
}
# These have neither a manifest nor a fingerprint.
SHAPES_WITHOUT_REFERENCE = {
    "longcat-diffusers": lambda: build_module_shapes(
        diffusers.LongCatImageTransformer2DModel, num_layers=10, num_single_layers=20
    ),
    "wan2.2-vae": lambda: build_module_shapes(
        diffusers.AutoencoderKLWan, z_dim=48, is_residual=True, in_channels=12, out_channels=12
    ),
    "sd3-vae": lambda: build_original_shapes(AE),
    "longcat": lambda: build_original_shapes(published.LONGCAT),
}


def expand_fp8_scaled_excerpt(shared):
    """Return all shapes, from a manifest that has only block 0 of each stack."""
    excerpt, shapes = read_manifest(shared, "qwen25vl-fp8-scaled-excerpt"), {}
    for name, shape in excerpt.items():
        indices = range(28 if ".layers.0." in name else 32 if ".blocks.0." in name else 1)
        shapes |= {re.sub(r"(layers|blocks)\.0", rf"\1.{index}", name): shape for index in indices}
    assert len(shapes) == 1446
    return shapes


@pytest.fixture
def files(request):
    def get_shapes(name):
        if name in SHAPES_WITH_FINGERPRINTS:
            expected, build_shapes = SHAPES_WITH_FINGERPRINTS[name]
            shapes = build_shapes()
            assert compute_fingerprint(shapes) == expected, name
            return shapes
        if name in SHAPES_WITHOUT_REFERENCE:
            return SHAPES_WITHOUT_REFERENCE[name]()
        shared = request.getfixturevalue("shared")
        if name in SHAPES_WITH_NAME_MANIFESTS:
            shapes = SHAPES_WITH_NAME_MANIFESTS[name]()
            assert shapes.keys() == read_manifest(shared, name).keys()
            return shapes
        if name == "z-image-single-file":  # its manifest notes that it lacks these
            return read_manifest(shared, name) | {"cap_pad_token": [1, 3840], "x_pad_token": [1, 3840]}
        return expand_fp8_scaled_excerpt(shared) if name == "qwen25vl-fp8-scaled" else read_manifest(shared, name)

    yield lambda **names: {flag: write_sparse(f"{name}.safetensors", get_shapes(name)) for flag, name in names.items()}
    for path in Path().iterdir():
        path.unlink()


def format_flags(files):
    return [argument for name, path in files.items() for argument in (f"--{name}".replace("n_m", "n-m"), path)]


T5, CLIP_L, FLUX_VAE = "flux1-dev-diffusers-t5xxl", "sdxl-diffusers-clip-l", "flux1-dev-diffusers-vae"
QWEN3, QWEN25, FLUX2_VAE = (
    "flux2-klein-4b-diffusers-qwen3",
    "qwen-image-diffusers-qwen25vl",
    "flux2-klein-4b-diffusers-vae",
)
FLUX1 = {"clip_l": CLIP_L, "t5xxl": T5, "vae": "ae"}
KLEIN_9B = {"llm": "flux2-klein-9b-diffusers-qwen3", "vae": FLUX2_VAE}
CASES = {
    "flux1-dev-single-file": ("FLUX.1 dev", FLUX1),
    "flux1-dev-diffusers-dit": ("FLUX.1 dev", FLUX1 | {"vae": FLUX_VAE}),
    "flux1-dev-all-in-one-names": ("FLUX.1 dev", {}),
    "flux1-schnell-single-file": ("FLUX.1 schnell", FLUX1),
    "flux1-schnell-diffusers-dit": ("FLUX.1 schnell", FLUX1),
    "flux1-fill": ("FLUX.1 Fill", FLUX1),
    "chroma-single-file": ("Chroma", {"t5xxl": T5, "vae": "ae"}),
    "chroma-diffusers-dit-names": ("Chroma", {"t5xxl": T5, "vae": FLUX_VAE}),
    "flux2-dev": ("FLUX.2 dev", {"llm": "mistral", "vae": FLUX2_VAE}),
    "flux2-klein-4b-single-file": ("FLUX.2 klein", {"llm": QWEN3, "vae": FLUX2_VAE}),
    "flux2-klein-4b-diffusers-dit": ("FLUX.2 klein", {"llm": QWEN3, "vae": FLUX2_VAE}),
    "flux2-klein-9b-single-file": ("FLUX.2 klein", KLEIN_9B),
    "flux2-klein-9b-diffusers-dit": ("FLUX.2 klein", KLEIN_9B),
    "sd3-clips": ("SD3", {}),
    "sd3-clips-t5": ("SD3", {}),
    "sd3-medium-all-in-one-names": ("SD3", {"t5xxl": T5}),
    "sd35-large-all-in-one-names": ("SD3", {"t5xxl": T5}),
    "sd35-large-diffusers-dit-names": ("SD3", FLUX1 | {"clip_g": "sdxl-diffusers-clip-g", "vae": "sd3-vae"}),
    "z-image-single-file": ("Z-Image", {"llm": QWEN3, "vae": "ae"}),
    "z-image-turbo-diffusers-dit": ("Z-Image Turbo", {"llm": QWEN3, "vae": FLUX_VAE}),
    "qwen-image-diffusers-dit": ("Qwen-Image", {"llm": QWEN25, "vae": "qwen-image-diffusers-vae"}),
    "qwen-image-diffusers-dit+": ("Qwen-Image", {"llm": "qwen25vl-fp8-scaled", "vae": "wan-vae"}),
    "longcat": ("LongCat-Image", {"llm": QWEN25, "vae": "ae"}),
    "longcat-diffusers": ("LongCat-Image", {"llm": QWEN25, "vae": FLUX_VAE}),
}


@pytest.mark.parametrize("name", CASES)
def test_published_model_is_recognized_and_every_tensor_is_used(files, caplog, name):
    title, companions = CASES[name]
    model = recognize_model(ModelOptions(**files(model=name.rstrip("+"), **companions)))
    assert f"{model.family.title} {model.traits.variant}".strip() == title
    assert not caplog.records  # a tensor that no network uses would be a warning
    assert ("llm_vision" in model.parts) == ("qwen25vl" in companions.get("llm", ""))
    for role, part in model.parts.items():
        if role == "diffusion_model" or (role == "vae" and "bn.running_mean" not in part.tensors):
            prefixes = (*part.role.prefixes, "vae.")
            used_prefixes = (
                prefix for prefix in prefixes if any(key.startswith(prefix) for key in part.source.tensors)
            )
            prefix = next(used_prefixes, "")
            stored_count = sum(ref.element_count for key, ref in part.source.tensors.items() if key.startswith(prefix))
            assert (
                sum(piece.element_count for tensor in part.tensors.values() for piece in tensor.pieces) == stored_count
            )


@pytest.mark.parametrize(
    ("name", "configs"),
    [
        ("flux1-dev-single-file", {published.FLUX1, published.T5_XXL, AE}),
        ("chroma-single-file", {published.CHROMA}),
        (
            "flux2-klein-4b-single-file",
            {published.KLEIN_4B, replace(published.QWEN3_4B, hidden_state_indices=(9, 18, 27))},
        ),
        ("flux2-dev", {replace(published.MISTRAL, hidden_state_indices=(10, 20, 30))}),
        ("z-image-single-file", {published.Z_IMAGE, replace(published.QWEN3_4B, hidden_state_indices=(35,))}),
        ("qwen-image-diffusers-dit", {published.QWEN_IMAGE, published.QWEN25_7B, published.VISION, published.WAN_VAE}),
    ],
)
def test_published_sizes_need_no_configuration(files, name, configs):
    parts = recognize_model(ModelOptions(**files(model=name, **CASES[name][1]))).parts
    assert configs <= {part.config for part in parts.values()}


@pytest.mark.parametrize(
    ("name", "missing_role"),
    [("z-image-single-file", "llm"), ("flux1-dev-single-file", "vae"), ("flux1-dev-single-file", "t5xxl")],
)
def test_a_missing_part_is_named_by_its_flag(sdcli, files, name, missing_role):
    paths = files(diffusion_model=name, **CASES[name][1])
    assert sdcli.expect_failure(
        *format_flags({key: path for key, path in paths.items() if key != missing_role})
    ).endswith(f"add --{missing_role}")
    assert f"--{missing_role}: typo.gguf was not found" in sdcli.expect_failure(
        *format_flags(paths | {missing_role: "typo.gguf"})
    )


@pytest.mark.parametrize(
    ("name", "flag", "wrong_file", "actual", "expected"),
    [
        ("flux1-dev-single-file", "vae", "sdxl-diffusers-vae", "4 latent channels", "16 latent channels"),
        ("flux1-dev-single-file", "vae", "wan-vae", "Wan's", "a KL autoencoder"),
        ("flux1-dev-single-file", "vae", "ltx23-diffusers-vae", "LTX-2", "VAE"),
        ("flux1-dev-single-file", "t5xxl", "wan22-t2v-a14b-diffusers-umt5xxl", "UMT5", "T5, 4096 wide"),
        ("flux1-dev-single-file", "t5xxl", CLIP_L, "clip_l", "T5 text encoder"),
        ("flux1-dev-single-file", "clip_l", "sdxl-diffusers-clip-g", "1280 wide", "768 wide"),
        ("flux2-klein-4b-single-file", "llm", KLEIN_9B["llm"], "Qwen3, 4096 wide", "Qwen3, 2560 wide"),
        ("flux2-klein-4b-single-file", "vae", "ae", "16 latent channels", "32 latent channels"),
        ("flux2-dev", "llm", QWEN3, "Qwen3, 2560 wide", "Mistral, 5120 wide"),
        ("z-image-single-file", "llm", QWEN25, "Qwen2.5, 3584 wide", "Qwen3, 2560 wide"),
        ("z-image-single-file", "llm", T5, "t5xxl", "language model"),
        ("z-image-single-file", "llm", "ltx23-diffusers-gemma3", "Gemma", "Qwen3"),
        ("qwen-image-diffusers-dit", "vae", "ae", "a KL autoencoder", "Wan's"),
        ("qwen-image-diffusers-dit", "vae", "wan2.2-vae", "48", ""),
        ("qwen-image-diffusers-dit", "llm_vision", QWEN3, "qwen3-4b", "vision tower"),
    ],
)
def test_incompatible_part_error_names_the_flag_and_the_actual_and_expected_network(
    sdcli, files, name, flag, wrong_file, actual, expected
):
    paths = files(diffusion_model=name, **CASES[name][1] | {flag: wrong_file})
    error = sdcli.expect_failure(*format_flags(paths), "--dry-run").replace(paths[flag], "")
    assert f"--{flag}" in error and actual in error.partition("needs")[0] and expected in error.partition("needs")[2], (
        error
    )


@pytest.mark.parametrize(
    ("name", "arguments", "expected_pattern"),
    [
        ("flux1-dev-single-file", (), r"FLUX.1 dev: .* CFG 1, guidance 3.5"),
        ("flux1-schnell-single-file", (), r"FLUX.1 schnell: .* 4 steps .* CFG 1\n"),
        ("flux1-dev-single-file", ("--cfg-scale", 2, "--steps", 9), r" 9 steps .* CFG 2,"),
        ("z-image-turbo-diffusers-dit", (), r"(?s)assuming Turbo.* 8 steps .* CFG 1\n"),
        ("z-image-single-file", (), r"(?s)assuming the base model.* CFG 5\n"),
    ],
)
def test_defaults_and_assumptions_are_logged(sdcli, files, name, arguments, expected_pattern):
    model_flags = format_flags(files(model=name, **CASES[name][1]))
    assert re.search(expected_pattern, sdcli.expect_success(*model_flags, *arguments, "--dry-run").err)


def test_z_image_reads_the_same_layer_of_a_truncated_text_encoder(shared, files):
    paths = files(diffusion_model="z-image-single-file", vae="ae")

    def open_with_layers(layer_count):
        shapes = {
            name: shape
            for name, shape in read_manifest(shared, QWEN3).items()
            if not (match := re.search(r"layers\.(\d+)", name)) or int(match[1]) < layer_count
        }
        return recognize_model(ModelOptions(llm=write_sparse(f"qwen{layer_count}.safetensors", shapes), **paths))

    assert (
        open_with_layers(36).parts["llm"].config.hidden_state_indices
        == open_with_layers(35).parts["llm"].config.hidden_state_indices
        == (35,)
    )
    with pytest.raises(SdcliError, match="truncated"):
        open_with_layers(27)
