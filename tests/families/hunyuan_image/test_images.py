"""End-to-end tests of HunyuanImage-3 against a reference built from transformers and diffusers modules."""

from pathlib import Path

import pytest

from dev.compare import compute_psnr, load_pixels
from sdcli.families.hunyuan_image.model import SparseMoeBlock
from sdcli.families.hunyuan_image.pipeline import HunyuanImagePipeline
from sdcli.planning.memory_strategies import MemoryStrategy
from tests import tiny
from tests.families.hunyuan_image import files
from tests.families.hunyuan_image.oracle import Oracle
from tests.input_images import write_test_image
from tests.sim.gpu import Simulation

PROMPT, SIZE = "a cat, at dusk", (152, 104)
FLAGS_WITHOUT_SIZE = ("-p", PROMPT, "--steps", 3, "-s", 5, "--rng", "cpu")
FLAGS = (*FLAGS_WITHOUT_SIZE, "-W", SIZE[0], "-H", SIZE[1])
USER_PREFIX, ASSISTANT_PREFIX = f"<|startoftext|>{files.SYSTEM_PROMPT}\n\nUser: ", "\n\nAssistant: "
IMAGE_PREFIX, UNCONDITIONAL_PROMPT = "<boi><img_size_128><img_ratio_13>", "<cfg>" * len(PROMPT)
ANSWER_PREFIX = f"<answer>{IMAGE_PREFIX}"
STAGE_FLAGS = ("--model-args", "hunyuan_stages=recaption+think,hunyuan_stage_tokens=5")
MIN_PSNR, IDENTICAL = 60, float("inf")


@pytest.fixture(scope="module")
def oracle(weights):
    return Oracle(weights)


def generate_image(sdcli, directory, *flags, **options):
    path = Path(f"image{len(list(Path().iterdir()))}.png")
    sdcli.expect_success("-m", directory, *flags, "-o", path, **options)
    assert load_pixels(path).std() > 10
    return path


def test_base_model_matches_reference(sdcli, model_directories, oracle):
    expected = oracle.generate_image(
        [[f"<|startoftext|>{text}{IMAGE_PREFIX}"] for text in (PROMPT, UNCONDITIONAL_PROMPT)], (5, -4), SIZE
    )
    assert compute_psnr(generate_image(sdcli, model_directories["base"], *FLAGS), expected) > MIN_PSNR


def test_instruct_with_a_negative_prompt_matches_reference(sdcli, model_directories, oracle):
    expected = oracle.generate_image(
        [[USER_PREFIX + text + ASSISTANT_PREFIX + ANSWER_PREFIX] for text in (PROMPT, "dull")], (2.5, -1.5), SIZE
    )
    assert compute_psnr(generate_image(sdcli, model_directories["instruct"], *FLAGS, "-n", "dull"), expected) > MIN_PSNR


def test_distil_embeds_guidance_and_target_timestep(sdcli, model_directories, oracle):
    expected = oracle.generate_image(
        [[USER_PREFIX + PROMPT + ASSISTANT_PREFIX + ANSWER_PREFIX]], (1,), SIZE, guidance=2496
    )
    assert compute_psnr(generate_image(sdcli, model_directories["distil"], *FLAGS), expected) > MIN_PSNR


def test_editing_with_two_references_and_image_guidance_matches_reference(sdcli, model_directories, oracle):
    wide, tall = write_test_image("a.png", 150, 100), write_test_image("b.png", 50, 120)
    references = [*oracle.encode_reference_image(wide, SIZE, 13), *oracle.encode_reference_image(tall, (72, 184), 23)]
    sequences = [
        [USER_PREFIX, *images, text + ASSISTANT_PREFIX + ANSWER_PREFIX]
        for images, text in ((references, PROMPT), (references, UNCONDITIONAL_PROMPT), ([], UNCONDITIONAL_PROMPT))
    ]
    actual = generate_image(
        sdcli, model_directories["instruct"], *FLAGS_WITHOUT_SIZE, "-r", "a.png", "-r", "b.png", "--img-cfg-scale", 1.5
    )
    assert compute_psnr(actual, oracle.generate_image(sequences, (2.5, -1, -0.5), SIZE)) > MIN_PSNR


def test_think_stops_at_its_end_token_and_recaption_at_the_token_limit(sdcli, undistilled_weights, oracle):
    prefix = [USER_PREFIX, *oracle.encode_reference_image(write_test_image("a.png", 150, 100), SIZE, 13)]
    unterminated = oracle.generate_text([*prefix, f"{PROMPT}{ASSISTANT_PREFIX}<think>"], "", 4)
    head, token = undistilled_weights["lm_head.weight"].clone(), oracle.tokenizer.token_to_id
    head[token("</think>")] = 1.001 * head[token(unterminated[-1])]
    oracle = Oracle(modified_weights := undistilled_weights | {"lm_head.weight": head})
    thought = oracle.generate_text([*prefix, f"{PROMPT}{ASSISTANT_PREFIX}<think>"], "</think>", 5)
    caption = oracle.generate_text(
        [*prefix, f"{PROMPT}{ASSISTANT_PREFIX}<think>{thought}</think><recaption>"], "</recaption>", 5
    )
    assert 0 < len(thought) < 4 and len(oracle.tokenizer.encode(caption)) == 5

    directory = files.write_model(Path("model"), modified_weights, files.INSTRUCT)
    log = sdcli.expect_success("-m", directory, *FLAGS, *STAGE_FLAGS, "-r", "a.png", "-o", "out.png").err
    assert f"think: {thought}\n" in log and f"recaption: {caption}\n" in log
    assert "the recaption stage is truncated at 5" in log and "the think stage is truncated" not in log
    texts = ((PROMPT, thought, caption), (UNCONDITIONAL_PROMPT, "<cfg>" * len(thought), "<cfg>" * 5))
    sequences = [
        [
            *prefix,
            f"{prompt}{ASSISTANT_PREFIX}<think>{think_text}</think><recaption>{caption_text}</recaption>{ANSWER_PREFIX}",
        ]
        for prompt, think_text, caption_text in texts
    ]
    assert compute_psnr(Path("out.png"), oracle.generate_image(sequences, (2.5, -1.5), SIZE)) > MIN_PSNR


def test_streamed_equals_resident(sdcli, model_directories):
    write_test_image("a.png", 150, 100)
    arguments = (model_directories["instruct"], *FLAGS, *STAGE_FLAGS, "-r", "a.png", "--steps", 2)
    resident = generate_image(sdcli, *arguments)
    for flags in (("--params-backend", "disk"), ("--params-backend", "disk", "--disable-prefetch")):
        assert compute_psnr(generate_image(sdcli, *arguments, *flags), resident) == IDENTICAL
    for split_mode in ("layer", "row"):
        with Simulation(tiny.GIB, tiny.GIB) as simulation:
            placement = ("--backend", "cuda0&cuda1", "--split-mode", split_mode, "--offload-to-cpu", "--dtype", "f32")
            assert (
                compute_psnr(generate_image(sdcli, *arguments, *placement, machine=simulation.machine), resident)
                > MIN_PSNR
            )


def test_batch_item_equals_single_run(sdcli, model_directories):
    """The prompt is encoded only once, in the first step of the first seed."""
    sdcli.expect_success("-m", model_directories["base"], *FLAGS, "-s", 4, "-b", 2, "-o", "batch%d.png")
    assert (
        compute_psnr(generate_image(sdcli, model_directories["base"], *FLAGS), max(Path().glob("batch*"))) == IDENTICAL
    )


def test_sequential_branches_match_batched_branches(sdcli, model_directories, monkeypatch):
    flags = (model_directories["base"], *FLAGS, "--steps", 2)
    batched, load_denoiser = generate_image(sdcli, *flags), HunyuanImagePipeline.load_denoiser
    monkeypatch.setattr(
        HunyuanImagePipeline,
        "load_denoiser",
        lambda self, load, _: load_denoiser(self, load, MemoryStrategy(sequential_branches=True)),
    )
    assert compute_psnr(generate_image(sdcli, *flags), batched) > MIN_PSNR


def test_lower_precision_gives_a_similar_image_and_keeps_routers_in_f32(
    sdcli, model_directories, undistilled_weights, monkeypatch
):
    flags = (model_directories["base"], *FLAGS, "--steps", 1, "--cfg-scale", 1)
    routers, route_tokens = [], SparseMoeBlock.route_tokens
    exact = generate_image(sdcli, *flags)
    monkeypatch.setattr(
        SparseMoeBlock, "route_tokens", lambda self, x: routers.append(self.router) or route_tokens(self, x)
    )
    assert compute_psnr(generate_image(sdcli, *flags, "--dtype", "bf16", "--type", "q8_0"), exact) > 25
    assert routers[0].equal(undistilled_weights["model.layers.0.mlp.gate.wg.weight"])
