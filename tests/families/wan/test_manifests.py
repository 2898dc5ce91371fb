"""Published tensor lists are recognized, and every tensor is used."""

import gzip
import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from diffusers.loaders import single_file_utils

from dev.wan import SMALL_CONFIG, UMT5, VAE21, get_original_shapes
from sdcli.checkpoints.sources import open_checkpoint
from sdcli.errors import SdcliError
from sdcli.families.model_loader import recognize_model
from sdcli.families.parts import read_part, validate_part
from sdcli.families.wan import spec as wan_family
from sdcli.networks.t5.config import LLAMA_CPP_NAMES
from sdcli.options.models import ModelOptions
from tests.families.wan.published import FLF2V, LARGE, TI2V, VACE, VAE22
from tests.tiny import write_sparse

ROLES = {role.config_class: role for role in (wan_family.DENOISER, *wan_family.COMMON_COMPANION_ROLES)}
I2V = replace(LARGE, in_channels=36)
FINGERPRINTS = {
    "9269f8db9040a9d860eaca435be61814": SMALL_CONFIG,
    "aafcfd9672c3a2456dc46e1cb6e52c70": LARGE,
    "3ef3b1f8e1dab83d5b71fd7b617f859f": FLF2V,
    "6bfcfb3b342cb286ce886889d519a77e": replace(FLF2V, num_image_positions=0),
    "7a513e1f257a861512b1afd387a8ecd9": VACE,
    "a61453409b67cd3246cf0c3bebad47ba": replace(SMALL_CONFIG, vace_in_channels=96, vace_layers=tuple(range(0, 30, 2))),
    "5b013604280dd715f8457c6ed6d6a626": I2V,
    "1f5ab7703c6fc803fdded85ff040c316": TI2V,
    "ccc42284ea13e1ad04693284c7a09be6": VAE21,
    "e1de6c02cdac79f8b739f4d3698cd216": VAE22,
    "9c8818c2cbea55eca56c7b447df170da": UMT5,
}


@pytest.fixture(autouse=True)
def remove_sparse_files(isolated):
    yield
    for path in Path().iterdir():
        path.unlink()


def assert_all_tensors_used(shapes, config):
    part = read_part(ROLES[type(config)], open_checkpoint("", write_sparse("model.safetensors", shapes)))
    assert part.config == config
    assert validate_part(part).tensors.keys() == part.tensors.keys()
    assert sum(len(tensor.pieces) for tensor in part.tensors.values()) == len(shapes)


@pytest.mark.parametrize("fingerprint", FINGERPRINTS)
def test_shapes_match_the_fingerprint_and_are_all_used(fingerprint):
    shapes = get_original_shapes(FINGERPRINTS[fingerprint])
    entries = [*shapes, *(f"{name}:{'_'.join(map(str, shape))}" for name, shape in shapes.items())]
    assert hashlib.md5(",".join(sorted(entries)).encode()).hexdigest() == fingerprint
    assert_all_tensors_used(shapes, FINGERPRINTS[fingerprint])


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("wan22-t2v-a14b-diffusers-dit", LARGE),
        ("wan22-t2v-a14b-diffusers-umt5xxl", UMT5),
        ("qwen-image-diffusers-vae", VAE21),
    ],
)
def test_manifest_tensors_are_all_used(shared, name, config):
    tensors = json.loads(gzip.decompress((shared / "manifests" / f"{name}.json.gz").read_bytes()))["tensors"]
    assert_all_tensors_used({key: entry["shape"] for key, entry in tensors.items()}, config)


def test_umt5_with_llama_cpp_names_is_recognized():
    shapes = {"token_embd.weight": (256384, 4096), "enc.output_norm.weight": (4096,)}
    sizes = {"attn_rel_b": (32, 64), "ffn_gate": (10240, 4096), "ffn_up": (10240, 4096), "ffn_down": (4096, 10240)}
    for leaf in (name for name in LLAMA_CPP_NAMES if name.startswith(("attn", "ffn"))):
        shape = sizes.get(leaf, (4096,) if leaf.endswith("norm") else (4096, 4096))
        shapes |= {f"enc.blk.{layer}.{leaf}.weight": shape for layer in range(24)}
    assert_all_tensors_used(shapes, UMT5)


@pytest.mark.parametrize(
    ("config", "convert"),
    [
        (replace(FLF2V, num_layers=2, num_image_positions=0), single_file_utils.convert_wan_transformer_to_diffusers),
        (replace(VACE, num_layers=2, vace_layers=(0, 1)), single_file_utils.convert_wan_transformer_to_diffusers),
        (VAE21, single_file_utils.convert_wan_vae_to_diffusers),
    ],
)
def test_key_map_agrees_with_diffusers_converter(config, convert):
    names = list(get_original_shapes(config))
    converted = convert({name: torch.tensor(index) for index, name in enumerate(names)})
    upstream_map, diffusers_map = config.get_key_map(names), config.get_key_map(converted)
    assert {diffusers_map.map_name(name): int(index) for name, index in converted.items()} == {
        upstream_map.map_name(name): index for index, name in enumerate(names)
    }


def recognize_sparse_model(denoiser, name="wan", vae=VAE21, t5xxl=UMT5, high_noise=None):
    """Return the recognized model, reduced to two layers for speed."""
    shapes = get_original_shapes(replace(denoiser, num_layers=2, vace_layers=denoiser.vace_layers[:1]))
    shapes = {f"model.diffusion_model.{key}": shape for key, shape in shapes.items()}
    for key, shape in get_original_shapes(replace(high_noise, num_layers=2)).items() if high_noise else ():
        shapes[f"model.high_noise_diffusion_model.{key}"] = shape
    files = {"vae": get_original_shapes(vae), "t5xxl": get_original_shapes(replace(t5xxl, num_layers=2))}
    files = {flag: write_sparse(f"{flag}.safetensors", part_shapes) for flag, part_shapes in files.items()}
    return recognize_model(ModelOptions(diffusion_model=write_sparse(f"{name}.safetensors", shapes), **files))


@pytest.mark.parametrize(
    ("arguments", "variant", "conditioning_mode", "size", "multiple", "steps", "shift"),
    [
        ({"denoiser": SMALL_CONFIG}, "2.1 T2V", "text", (832, 480), 16, 50, 5),
        ({"denoiser": LARGE, "high_noise": LARGE}, "2.2 T2V", "text", (1280, 720), 16, 40, 12),
        ({"denoiser": I2V, "high_noise": I2V}, "2.2 I2V", "frames", (1280, 720), 16, 40, 5),
        ({"denoiser": TI2V, "vae": VAE22}, "2.2 TI2V", "start", (1280, 704), 32, 50, 5),
        ({"denoiser": VACE}, "VACE", "control", (1280, 720), 16, 50, 16),
    ],
)
def test_variant_sets_conditioning_mode_and_defaults(
    arguments, variant, conditioning_mode, size, multiple, steps, shift
):
    model = recognize_sparse_model(**arguments)
    traits, video = model.traits, model.traits.capabilities.video
    assert (traits.variant, video.conditioning_mode, traits.defaults.size, traits.capabilities.size_multiple) == (
        variant,
        conditioning_mode,
        size,
        multiple,
    )
    assert (traits.defaults.sampling.steps, torch.e ** traits.defaults.sampling.flow.mu_range[0]) == (
        steps,
        pytest.approx(shift),
    )
    assert bool(video.high_noise) == ("high_noise" in arguments)
    assert not traits.unsupported_reason and not traits.assumptions


def test_missing_companions_are_named():
    assert "--clip_vision" in recognize_sparse_model(FLF2V).traits.unsupported_reason
    assert (
        "--high-noise-diffusion-model"
        in recognize_sparse_model(LARGE, "wan2.2_t2v_low_noise_14B").traits.assumptions[0]
    )
    assert "input channels" in recognize_sparse_model(replace(LARGE, in_channels=52)).traits.unsupported_reason


def test_incompatible_companions_are_rejected():
    with pytest.raises(SdcliError, match=r"--vae: it is Wan's autoencoder with 16 latent .* with 48"):
        recognize_sparse_model(TI2V)
    with pytest.raises(SdcliError, match=r"--t5xxl: it is T5, 4096 wide, .* needs UMT5"):
        recognize_sparse_model(SMALL_CONFIG, t5xxl=replace(UMT5, vocab_size=32128))
