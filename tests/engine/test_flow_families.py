"""End-to-end tests of the transformer families against diffusers pipelines."""

import shutil
from pathlib import Path

import pytest
import torch
from diffusers.pipelines.longcat_image import pipeline_longcat_image_edit
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus
from PIL import Image
from safetensors.torch import load_file, save_file

from dev.compare import compute_psnr, load_pixels
from sdcli.nn.scope import Scope
from tests import layouts, tiny
from tests.input_images import write_test_image
from tests.sim.gpu import Simulation

PROMPT, NEGATIVE_PROMPT = 'a caf\u00e9\'s sign that says "\u958b OPEN", at dusk \U0001f319', "blurry,  dull"
FLAGS = ("-p", PROMPT, "--steps", 3, "-W", 80, "-H", 48, "-s", 5, "--rng", "cpu")
GUIDANCE_FLAGS = ("-n", NEGATIVE_PROMPT, "--cfg-scale", 3)
MIN_PSNR, IDENTICAL = 55, float("inf")
# The pipeline options that equal the command's defaults, or GUIDANCE_FLAGS.
CASES = {
    "flux1-dev": {"guidance_scale": 3.5, "true_cfg_scale": 3},
    "flux1-schnell": {"max_sequence_length": 256},
    "chroma": {"guidance_scale": 3},
    "flux2-dev": {"guidance_scale": 4},
    "flux2-klein": {"guidance_scale": 1},
    "sd3": {"guidance_scale": 3},
    "sd3.5": {"guidance_scale": 3},
    "z-image-turbo": {"guidance_scale": 2},  # this pipeline's scale is the CFG scale minus 1
    "qwen-image": {"true_cfg_scale": 3},
    "longcat": {"guidance_scale": 3, "enable_prompt_rewrite": False},
}
UNGUIDED_MODELS = ("flux1-schnell", "flux2-dev", "flux2-klein")


def render_reference(pipeline, **options):
    default_options = {
        "num_inference_steps": 3,
        "width": 80,
        "height": 48,
        "generator": torch.Generator().manual_seed(5),
    }
    options = {
        key: value for key, value in ({"prompt": PROMPT} | default_options | options).items() if value is not None
    }
    image = pipeline(**options).images[0]
    assert load_pixels(image).std() > 10
    return image


def get_flags(name):
    return FLAGS if name in UNGUIDED_MODELS else (*FLAGS, *GUIDANCE_FLAGS)


def get_token_embedding(encoder):
    return encoder.encoder.embed_tokens if encoder.config.model_type == "t5" else encoder.get_input_embeddings()


@pytest.mark.parametrize("name", CASES)
def test_image_and_token_ids_match_diffusers(sdcli, flow, monkeypatch, name):
    pipeline, directory = flow(name)
    expected_ids, actual_ids, make_row_lookup = [], [], Scope.make_row_lookup

    def make_recording_lookup(scope, name="weight"):
        def look_up_rows(rows):
            if "token" in scope.prefix or "shared" in scope.prefix:
                actual_ids.extend(rows.view(-1, rows.shape[-1]).tolist())
            return make_row_lookup(scope, name)(rows)

        return look_up_rows

    monkeypatch.setattr(Scope, "make_row_lookup", make_recording_lookup)
    encoders = [part for key, part in pipeline.components.items() if key.startswith("text_encoder")]
    hooks = [
        get_token_embedding(part).register_forward_pre_hook(lambda _, ids: expected_ids.extend(ids[0].tolist()))
        for part in encoders
    ]
    expected = render_reference(
        pipeline, **CASES[name], negative_prompt=None if name in UNGUIDED_MODELS else NEGATIVE_PROMPT
    )
    for hook in hooks:
        hook.remove()
    assert compute_psnr(sdcli.render_image("-m", directory, *get_flags(name)), expected) > MIN_PSNR

    def strip_padding(sequences):
        """Drop padding tokens, and LongCat's template suffix, which follows the padding and affects no output."""
        ids = ([token for token in sequence if token not in (0, 11, 151643)] for sequence in sequences)
        return sorted(
            sequence[:-5] if name == "longcat" and sequences is expected_ids else sequence for sequence in ids
        )

    assert strip_padding(actual_ids) == strip_padding(expected_ids)


@pytest.mark.parametrize("name", CASES)
def test_upstream_files_give_the_same_image_as_the_diffusers_directory(sdcli, flow, name):
    """Upstream files have no schedule or latent scale, so this also tests the defaults against upstream's."""
    _, directory = flow(name)
    expected, files = (
        sdcli.render_image("-m", directory, *get_flags(name)),
        layouts.write_split_files(directory, Path("split")),
    )
    denoiser = files.pop("--diffusion-model")
    parts = [argument for pair in files.items() for argument in pair]
    for flag, path in (
        ("-m", denoiser),
        ("--diffusion-model", layouts.write_prefixed_copy(denoiser, "model.diffusion_model.")),
    ):
        assert compute_psnr(sdcli.render_image(flag, path, *parts, *get_flags(name)), expected) > 70
    assert (
        compute_psnr(
            sdcli.render_image("-m", layouts.write_all_in_one(directory, Path("whole")), *get_flags(name)), expected
        )
        > 70
    )


@pytest.mark.parametrize("name", CASES)
def test_streamed_equals_resident(sdcli, flow, name):
    arguments = ("-m", flow(name)[1], *get_flags(name), "--model-args", "text_length=64")
    resident = sdcli.render_image(*arguments)
    assert compute_psnr(sdcli.render_image(*arguments, "--params-backend", "disk"), resident) == IDENTICAL
    with Simulation(tiny.GIB, tiny.GIB) as simulation:
        placement = ("--backend", "cuda0&cuda1", "--offload-to-cpu", "--dtype", "f32", "--steps", 3)
        assert compute_psnr(sdcli.render_image(*arguments, *placement, machine=simulation.machine), resident) > 50


@pytest.mark.parametrize("unmasked_count", [1, 3, None])
def test_chroma_attention_masks_match_sd_cli(sdcli, flow, unmasked_count):
    """T5 attends to all padding tokens, and the denoiser to `unmasked_count` of them (all if None)."""
    pipeline, directory = flow("chroma")
    ids, mask = pipeline.tokenizer(PROMPT, padding="max_length", max_length=64, return_tensors="pt").values()
    mask = torch.arange(64)[None] < (mask.sum() + unmasked_count if unmasked_count else 64)
    text = {"prompt": None, "prompt_embeds": pipeline.text_encoder(ids)[0], "prompt_attention_mask": mask}
    text["negative_prompt_attention_mask"] = mask  # which the pipeline prepares even without guidance
    mask_argument = f"chroma_t5_mask_pad={unmasked_count}" if unmasked_count else "chroma_use_dit_mask=false"
    arguments = ("--cfg-scale", 1, "--model-args", f"text_length=64,chroma_use_t5_mask=false,{mask_argument}")
    assert (
        compute_psnr(
            sdcli.render_image("-m", directory, *FLAGS, *arguments),
            render_reference(pipeline, guidance_scale=1, **text),
        )
        > MIN_PSNR
    )


def test_sd3_without_t5_matches_diffusers(sdcli, flow):
    pipeline, directory = flow("sd3")
    shutil.copytree(directory, "model", ignore=shutil.ignore_patterns("text_encoder_3"))
    pipeline_without_t5 = type(pipeline)(**pipeline.components | {"text_encoder_3": None, "tokenizer_3": None})
    expected = render_reference(pipeline_without_t5, guidance_scale=3, negative_prompt=NEGATIVE_PROMPT)
    assert compute_psnr(sdcli.render_image("-m", "model", *FLAGS, *GUIDANCE_FLAGS), expected) > MIN_PSNR


def test_sd3_without_t5_reads_past_the_first_chunk(sdcli, flow):
    shutil.copytree(flow("sd3")[1], "model", ignore=shutil.ignore_patterns("text_encoder_3"))
    first, second = (sdcli.render_image("-m", "model", *FLAGS, "-p", "red " * 200 + word) for word in ("cat", "dog"))
    assert compute_psnr(first, second) < IDENTICAL
    assert "first 300 tokens; raise --model-args" in sdcli.expect_success("-m", "model", *FLAGS, "-p", "red " * 301).err


def test_sd3_does_not_apply_the_projection_of_clip_l(sdcli, flow):
    _, directory = flow("sd3")
    path = shutil.copytree(directory, Path("sd3")) / "text_encoder/model.safetensors"
    save_file(load_file(directory / path.relative_to("sd3")) | {"text_projection.weight": torch.randn(8, 8)}, path)
    assert (
        compute_psnr(sdcli.render_image("-m", "sd3", *FLAGS), sdcli.render_image("-m", directory, *FLAGS)) == IDENTICAL
    )


def test_qwen_image_defaults_to_the_upstream_negative_prompt(sdcli, flow):
    pipeline, directory = flow("qwen-image")
    expected = render_reference(pipeline, true_cfg_scale=4, negative_prompt=" ")
    image = sdcli.render_image("-m", directory, *FLAGS)
    assert (
        compute_psnr(image, expected)
        > MIN_PSNR
        > compute_psnr(sdcli.render_image("-m", directory, *FLAGS, "-n", ""), expected)
    )
    sdcli.expect_success("--from-image", image, "-m", directory, "-o", "again.png")
    assert compute_psnr("again.png", image) == IDENTICAL


def test_kontext_matches_diffusers(sdcli, flow):
    (pipeline, directory), image = flow("flux1-kontext"), write_test_image("in.png", 64, 96)
    expected = render_reference(pipeline, image=image, guidance_scale=2.5, max_area=80 * 48, _auto_resize=False)
    assert (
        compute_psnr(
            sdcli.render_image("-m", directory, *FLAGS, "-r", "in.png", "--disable-auto-resize-ref-image"), expected
        )
        > MIN_PSNR
    )


def test_fill_matches_diffusers(sdcli, flow):
    (pipeline, directory), image = flow("flux1-fill"), write_test_image("in.png", 80, 48)
    mask = Image.new("L", (80, 48))
    mask.paste(255, (13, 5, 50, 31))
    mask.save("mask.png")
    # sd-cli encodes both images from one stream of noise, and then starts again from the seed.
    initial_noise = torch.randn(1, 16, 6, 10, generator=torch.Generator().manual_seed(5))
    generator = torch.Generator().manual_seed(5)
    torch.randn(1, 16, 6, 10, generator=generator)
    latents = pipeline._pack_latents(initial_noise, 1, 16, 6, 10)
    expected = render_reference(pipeline, image=image, mask_image=mask, latents=latents, generator=generator)
    flags = ("-i", "in.png", "--mask", "mask.png", "--mask-composite", "off")
    assert compute_psnr(sdcli.render_image("-m", directory, *FLAGS, *flags), expected) > MIN_PSNR


@pytest.mark.parametrize("name", ["flux2-dev", "flux2-klein"])
def test_flux2_reference_images_match_diffusers(sdcli, flow, name):
    (pipeline, directory), images = flow(name), [write_test_image("a.png", 64, 96), write_test_image("b.png", 112, 64)]
    expected = render_reference(pipeline, image=images, **CASES[name])
    assert compute_psnr(sdcli.render_image("-m", directory, *FLAGS, "-r", "a.png", "-r", "b.png"), expected) > MIN_PSNR


@pytest.mark.parametrize(
    ("name", "module", "count"),
    [
        ("qwen-image-edit", pipeline_qwenimage_edit, 1),
        ("qwen-image-edit-2511", pipeline_qwenimage_edit_plus, 2),
        ("longcat-edit", pipeline_longcat_image_edit, 1),
    ],
)
def test_vision_language_editing_matches_diffusers(sdcli, flow, monkeypatch, name, module, count):
    """The reference images have a sixteenth of the default area, for speed."""
    (pipeline, directory), calculate_dimensions = flow(name), module.calculate_dimensions
    monkeypatch.setattr(
        module,
        "calculate_dimensions",
        lambda area, ratio: calculate_dimensions(256**2 if area == 1024**2 else area, ratio),
    )
    images = [write_test_image("0.png", 150, 100), write_test_image("1.png", 90, 120)][:count]
    options = {"true_cfg_scale": 3} if "qwen" in name else {"guidance_scale": 3, "width": None, "height": None}
    expected = render_reference(
        pipeline, image=images if count > 1 else images[0], negative_prompt=NEGATIVE_PROMPT, **options
    )
    references = [argument for index in range(count) for argument in ("-r", f"{index}.png")]
    size = ("-W", expected.width, "-H", expected.height, "--ref-image-args", f"vae_input_max_pixels={256**2}")
    assert (
        compute_psnr(sdcli.render_image("-m", directory, *FLAGS, *GUIDANCE_FLAGS, *references, *size), expected)
        > MIN_PSNR
    )
