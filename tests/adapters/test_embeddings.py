"""An embedding that contains the token vectors of some words must generate the same image as those words."""

from pathlib import Path

import pytest
import torch

from dev.compare import compute_psnr
from sdcli.tokenization.clip import tokenize_clip_text
from tests import tiny
from tests.adapters.files import create_lora_layer, open_model, prefix_keys, read_values, sample_noise, save_adapter

IDENTICAL_PSNR = float("inf")


def read_token_vectors(model, words):
    encoders = {role: part for role, part in open_model(model=model).parts.items() if role.startswith("clip")}
    return {
        role: read_values(part.tensors["embeddings.token_embedding.weight"])[tokenize_clip_text(words)]
        for role, part in encoders.items()
    }


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_trigger_words_expand_to_their_vectors(sdcli, request, family):
    model, long_text = request.getfixturevalue(family), "very " * 80
    for name, words in (("My-Pet_2", "small red cat"), ("my-pet", "dog"), ("Long", long_text)):
        save_adapter(name, read_token_vectors(model, words))
    Path("unused.pt").write_text("a broken file that no prompt names")
    actual = sdcli.render_image(
        "-m", model, "--embd-dir", ".", "-p", "a (my-pet_2:1.3), MY-PET along", "-n", "long my-pet"
    )
    assert (
        compute_psnr(
            actual, sdcli.render_image("-m", model, "-p", "a (small red cat:1.3), dog along", "-n", f"{long_text}dog")
        )
        == IDENTICAL_PSNR
    )

    assert sdcli.expect_success("--from-image", actual, "-m", model, "--embd-dir", ".", "--json").json["warnings"] == []
    assert compute_psnr(Path("output.png"), actual) == IDENTICAL_PSNR
    Path("empty").mkdir()
    message = sdcli.expect_failure("--from-image", actual, "-m", model, "--model-dir", "empty", "--dry-run")
    assert "embedding was not found" in message and "--embd-dir" in message


@pytest.mark.parametrize(
    "layout",
    [
        lambda rows: {"string_to_token": {"*": torch.tensor(265)}, "string_to_param": {"*": rows}, "step": 5},
        lambda rows: {"string_to_param": torch.nn.ParameterDict({"*": torch.nn.Parameter(rows)})},
        lambda rows: {"<pet>": rows[0]},
    ],
    ids=["A1111", "original", "diffusers"],
)
def test_every_pickled_layout_is_loaded(sdcli, sd1, layout):
    torch.save(layout(read_token_vectors(sd1, "cat")["clip_l"]), "pet.pt")
    assert (
        compute_psnr(sdcli.render_image("-m", sd1, "--embd-dir", ".", "-p", "a pet"), sdcli.render_image("-m", sd1))
        == IDENTICAL_PSNR
    )


def test_incompatible_embeddings_are_reported(sdcli, sd1, sdxl, flow):
    save_adapter("pet", {"emb_params": sample_noise(2, 768)})
    save_adapter("half", {"emb_params": sample_noise(2, 16)})
    save_adapter("uneven", {"clip_l": sample_noise(2, 16), "clip_g": sample_noise(3, 24)})
    assert "is an embedding for SD 1.x" in sdcli.expect_failure("-m", sd1, "--embd-dir", ".", "-p", "a", "-n", "pet")
    assert "of size 16 and 24" in sdcli.expect_failure("-m", sdxl, "--embd-dir", ".", "-p", "half")
    assert "of size 16;" in sdcli.expect_failure("-m", sd1, "--embd-dir", ".", "-p", "uneven")
    assert "as many vectors" in sdcli.expect_failure("-m", sdxl, "--embd-dir", ".", "-p", "uneven")
    assert "--embd-dir: cannot read absent" in sdcli.expect_failure("-m", sd1, "--embd-dir", "absent", "-p", "a")
    outcome = sdcli.expect_success(
        "-m", flow("flux1-dev")[1], *tiny.QUICK_ARGUMENTS, "--embd-dir", ".", "-p", "pet", "--dry-run"
    )
    assert "reads pet as plain text" in outcome.err


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_tags_and_references_expand_to_their_vectors(sdcli, request, family):
    model = request.getfixturevalue(family)
    Path("store/more").mkdir(parents=True)
    for name, words in (("Pet (2)", "red cat"), ("store/My pet", "dog"), ("store/more/Bird", "small bird")):
        save_adapter(name, read_token_vectors(model, words))
    prompt = r"(<Embedding:Pet (2).safetensors>:1.3) <embedding:more/Bird> \<embedding:my pet>"
    negative_prompt = "(embedding:my pet:0.5), embedding:more/Bird.safetensors, EMBEDDING:more/Bird."
    actual = sdcli.render_image("-m", model, "--embd-dir", "store", "-p", prompt, "-n", negative_prompt)
    flags = ("-p", r"(red cat:1.3) small bird \<embedding:my pet>", "-n", "(dog:0.5), small bird, small bird.")
    assert compute_psnr(actual, sdcli.render_image("-m", model, *flags)) == IDENTICAL_PSNR


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_bundled_embedding_expands_to_its_vectors(sdcli, request, family):
    model, (tensors, _) = request.getfixturevalue(family), create_lora_layer("lora_unet_time_embed_0", (64, 16))
    tables = read_token_vectors(model, "red cat")
    bundle = prefix_keys("bundle_emb.Pet", tables if family == "sdxl" else {"string_to_param.*": tables["clip_l"]})
    save_adapter("plain", tensors)
    save_adapter("bundle", tensors | bundle | {"bundle_emb.unmentioned.emb_params": sample_noise(1, 7)})
    actual = sdcli.render_image("-m", model, "-p", "a pet<lora:bundle>", "-n", "PET")
    assert (
        compute_psnr(actual, sdcli.render_image("-m", model, "-p", "a red cat<lora:plain>", "-n", "red cat"))
        == IDENTICAL_PSNR
    )
    assert b"TI hashes" not in actual.read_bytes()


def test_unusable_tags_and_references_are_errors(sdcli, sd1, flow):
    save_adapter("pet", {"emb_params": sample_noise(2, 16)})
    assert "<embedding:absent>: no such file" in sdcli.expect_failure("-m", sd1, "-p", "<embedding:absent>")
    for reference in ("embedding:absent", "embedding:pet-2", "embedding:../here/pet"):
        assert f"{reference}: no such file" in sdcli.expect_failure("-m", sd1, "--embd-dir", ".", "-p", reference)
    for text in ("<embedding:pet>", "embedding:pet"):
        message = sdcli.expect_failure("-m", flow("flux1-dev")[1], "--embd-dir", ".", "-p", text)
        assert f"{text}: FLUX.1 takes no embeddings" in message
