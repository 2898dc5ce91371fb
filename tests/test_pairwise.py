"""Pairwise tests: every pair of features occurs in a successful command, or is rejected before loading."""

import json
import random
import re
from contextlib import nullcontext
from functools import cache
from itertools import combinations, product
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from dev import synth
from dev.compare import compute_psnr
from sdcli.families.model_loader import recognize_model
from sdcli.families.registry import FAMILIES
from sdcli.networks.clip.config import ClipConfig
from sdcli.options.models import ModelOptions
from sdcli.specs.layer_kinds import is_token_projection
from tests import tiny
from tests.families.hunyuan_image.conftest import model_directories, undistilled_weights, weights  # noqa: F401
from tests.families.sensenova import oracle as sensenova
from tests.families.wan.conftest import wan  # noqa: F401
from tests.input_images import write_test_image
from tests.sim.gpu import Simulation

SHORT_TEXT = "--model-args text_length=16"
UNETS = ("sd1", "sd2", "sdxl", "refiner")
FLOWS = ("flux1-dev", "chroma", "flux2-dev", "flux2-klein", "sd3", "z-image-turbo", "qwen-image", "longcat")
VIDEOS = {"wan": "t2v-a14b", "wan-frames": "i2v-a14b"}  # the second is used with an input image
FAMILY_FLAGS = dict.fromkeys((*UNETS, "sensenova"), "") | dict.fromkeys(FLOWS, SHORT_TEXT)
FAMILY_FLAGS |= {"hunyuan": "", "wan": f"{SHORT_TEXT} -M vid_gen --video-frames 5 --high-noise-steps 3 --steps 1"}
REUSE_THIRD_STEP = "--scm-mask 1,1,0 --scm-policy static"
MASK, HIRES = "-i in.png --strength 1 --mask mask.png", "--hires --hires-scale 1.5 --hires-steps 1"
TEACACHE = "--cache-mode teacache --cache-option coefficients=1:0 --scm-mask 1,0 --scm-policy static"
CHOICES = {
    "family": tuple(FAMILY_FLAGS),
    "format": ("", "--type q8_0", "--type q4_0", "--type f8_e4m3", "--type orbit_w4a16"),
    # Each is compared with the same command with its weights resident on the CPU.
    "placement": (
        "--params-backend disk",
        "--offload-to-cpu",
        "--backend cuda0&cuda1",
        "--backend cuda0&cuda1 --split-mode row",
    ),
    "lora": ("", "-p cat<lora:some:0.5>"),
    "input": ("", "-i in.png", MASK, HIRES),
    # One cache of block outputs, one of network outputs, and two of the prediction.
    "cache": (
        "",
        TEACACHE,
        *(f"--cache-mode {mode} {REUSE_THIRD_STEP}" for mode in ("easycache", "spectrum")),
        f"--fast --cache-mode forecast {REUSE_THIRD_STEP}",
    ),
    "batch": ("", "-b 2"),
}
REJECTED_PAIRS = {
    **{(("family", name), ("cache", TEACACHE)): "teacache does not support this model" for name in UNETS},
    (("family", "wan"), ("input", MASK)): "is for images",
    (("family", "wan"), ("input", HIRES)): "--hires is for images",
}


def generate_pairwise_cases():
    """Return cases that cover every pair of `CHOICES`, selected greedily from seeded samples.

    No case contains one of `REJECTED_PAIRS`, because a rejected command would not test its other pairs.
    """
    rng, rows = random.Random(0), []
    columns = [[(name, value) for value in values] for name, values in CHOICES.items()]
    uncovered_pairs = {
        pair for column_pair in combinations(columns, 2) for pair in product(*column_pair)
    } - REJECTED_PAIRS.keys()
    while uncovered_pairs:
        required_values = dict(min(uncovered_pairs))
        candidate_columns = [
            [(name, required_values[name])] if name in required_values else column
            for name, column in zip(CHOICES, columns, strict=True)
        ]
        sampled_rows = (list(map(rng.choice, candidate_columns)) for _ in range(200))
        valid_rows = (row for row in sampled_rows if REJECTED_PAIRS.keys().isdisjoint(combinations(row, 2)))
        rows.append(max(valid_rows, key=lambda row: len(uncovered_pairs.intersection(combinations(row, 2)))))
        uncovered_pairs.difference_update(combinations(rows[-1], 2))
    return list(map(dict, rows))


@pytest.fixture(scope="module")
def models(tmp_path_factory, flow, wan, model_directories):  # noqa: F811
    """A function that returns the path of a small model of a family, built on first use."""
    root = tmp_path_factory.mktemp("pairwise")
    clip_g = ClipConfig(32, 3, 2, 32, quick_gelu=False, projection_dim=32)
    # The hidden sizes are large enough for the block size of every weight type.
    unets = {
        "sd1": (32, 0, {synth.CLIP: ClipConfig(32, 3, 2, 32, quick_gelu=True)}),
        "sd2": (32, 0, {synth.CLIP: ClipConfig(32, 3, 2, 32, quick_gelu=True)}),
        "sdxl": (48, 32 + 6 * 8, {synth.XL_CLIP_L: tiny.CLIP, synth.XL_CLIP_G: clip_g}),
        "refiner": (32, 32 + 5 * 8, {synth.XL_CLIP_G: clip_g}),
    }

    @cache
    def get_model_path(name):
        if name in FLOWS:
            return flow(name)[1]
        if name == "sensenova":
            return sensenova.save_shards(sensenova.build_pipeline().dit.state_dict(), root / name)
        if name == "hunyuan":
            return model_directories["base"]
        if name in VIDEOS:
            return wan(VIDEOS[name])[1]
        cross_attention_dim, adm_channels, encoders = unets[name]
        unet = synth.make_unet_config((16, 32), (0, 1), (2, 2), cross_attention_dim, adm_channels, blocks=1, groups=4)
        path = tiny.write_checkpoint({synth.UNET: unet, synth.VAE: tiny.VAE, **encoders}, root / f"{name}.safetensors")
        settings = tiny.SETTINGS | {"unet": tiny.SETTINGS["unet"] | {"use_linear_projection": name == "sd2"}}
        tiny.get_sidecar_path(path).write_text(json.dumps(settings))
        return path

    return get_model_path


def write_lora(model):
    """Write some.safetensors, a LoRA for every matrix in the denoiser's blocks, keyed by the names in `model`."""
    denoiser, lora = recognize_model(ModelOptions(model=str(model))).parts["diffusion_model"], {}
    for name, tensor in denoiser.tensors.items():
        if is_token_projection(denoiser, name) and name.endswith(".weight") and len(tensor.shape) == 2:
            ref = tensor.pieces[0]
            rows = sum(piece.shape[0] for piece in tensor.pieces if piece.name == ref.name)
            stem = re.sub(r"^(transformer(_2)?|model.diffusion_model)\.|\.weight$", "", ref.name)
            lora[f"diffusion_model.{stem}.lora_down.weight"] = torch.randn(2, ref.shape[1]) / 8
            lora[f"diffusion_model.{stem}.lora_up.weight"] = torch.randn(rows, 2) / 8
    save_file(lora, "some.safetensors")


def build_arguments(models, case):
    family, feature_flags = (
        case["family"],
        [value for name, value in case.items() if name not in ("family", "placement")],
    )
    model = models("wan-frames" if family == "wan" and "-i" in case.get("input", "").split() else family)
    write_test_image("in.png", 64, 64).point(lambda level: 255 * (level > 128)).save("mask.png")
    if case.get("lora"):
        write_lora(model)
    if family == "wan" and case.get("batch"):  # several videos cannot be saved frame by frame
        feature_flags.append("--video-frames 1")
    size = 64 if family in (*UNETS, "sensenova") else 32
    return [
        "-m",
        model,
        *f"-p cat -W {size} -H {size} --steps 3 --dtype f32 {FAMILY_FLAGS[family]} {' '.join(feature_flags)}".split(),
    ]


def test_every_family_is_covered_and_supports_every_weight_type(models):
    for weight_type in (choice.removeprefix("--type ") for choice in filter(None, CHOICES["format"])):
        recognized_models = [
            recognize_model(ModelOptions(model=str(models(name)), type=weight_type)) for name in CHOICES["family"]
        ]
        assert {model.family.pipeline_path for model in recognized_models} == {
            family.pipeline_path for family in FAMILIES
        }
        for model in recognized_models:
            assert any(tensor.pieces[0].target_format for tensor in model.parts["diffusion_model"].tensors.values())


@pytest.mark.parametrize("pair", REJECTED_PAIRS, ids=str)
def test_unsupported_pair_is_rejected(sdcli, models, pair):
    """A dry run loads nothing."""
    assert REJECTED_PAIRS[pair] in sdcli.expect_failure(*build_arguments(models, dict(pair)), "--dry-run")


@pytest.mark.parametrize("case", generate_pairwise_cases(), ids=lambda case: " ".join(filter(None, case.values())))
def test_feature_combination_matches_resident_cpu_output(sdcli, models, case):
    flags, placement = [*build_arguments(models, case), "--json"], case["placement"].split()
    output_count = 1 + bool(case["batch"])
    resident_report = sdcli.expect_success(*flags, "-o", "resident/%d.png").json
    with Simulation(tiny.GIB, tiny.GIB) if "disk" not in placement else nullcontext() as simulation:
        placed_report = sdcli.expect_success(
            *flags, *placement, "-o", "placed/%d.png", machine=simulation and simulation.machine
        ).json

    denoiser = placed_report["plan"]["components"]["diffusion"]
    if "--backend" in placement:
        assert denoiser["compute"] == "cuda0&cuda1" and all(gpu.get_peak_bytes() for gpu in simulation.gpus)
    else:
        assert denoiser["resident_bytes"] < denoiser["bytes"]
    assert len(resident_report["outputs"]) == len(placed_report["outputs"]) == output_count
    assert not case["cache"] or all(
        output["reused_steps"] for output in (*resident_report["outputs"], *placed_report["outputs"])
    )
    # Simulated GPUs have no 8-bit matmuls, so with --fast they differ from the CPU.
    min_psnr = float("inf") if "disk" in placement else 25 if "--fast" in case["cache"] else 50
    image_paths = sorted(Path("resident").rglob("*.png"))
    assert len({path.read_bytes() for path in image_paths}) >= output_count
    assert all(compute_psnr(path, Path("placed", path.name)) >= min_psnr for path in image_paths)
