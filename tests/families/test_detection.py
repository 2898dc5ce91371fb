"""The specs' `match_checkpoint` conditions are mutually exclusive."""

import pytest

from sdcli.checkpoints.sources import open_checkpoint
from sdcli.errors import ModelLoadError
from sdcli.families import model_loader
from sdcli.families.detection import identify_tensors, match_families
from sdcli.families.flux1.spec import Flux1Spec
from sdcli.families.registry import FAMILIES
from sdcli.specs.checkpoint_signature import CheckpointSignature
from tests.published import read_manifest


def test_no_published_file_matches_two_families(shared):
    match_count = 0
    for path in sorted((shared / "manifests").glob("*.json.gz")):
        name = path.name.removesuffix(".json.gz")
        shapes = {key: tuple(shape or ()) for key, shape in read_manifest(shared, name).items()}
        if not identify_tensors(shapes).unsupported_title:
            families = match_families(CheckpointSignature(shapes))
            assert len(families) <= 1, name
            match_count += len(families)
    assert match_count >= 40


@pytest.mark.parametrize(
    ("family_name", "layer_sizes"),
    [
        ("flux1", {"double_blocks.0.img_attn.qkv": 3072}),
        ("flux1", {"transformer_blocks.0.attn.to_k": 3072, "single_transformer_blocks.0.attn.to_k": 3072}),
        ("flux2", {"double_blocks.0.img_attn.qkv": 4096}),
        ("flux2", {"double_blocks.0.img_attn.qkv": 6144}),
        ("chroma", {"double_blocks.0.img_attn.qkv": 3072, "distilled_guidance_layer.in_proj": 64}),
        ("longcat", {"double_blocks.0.img_attn.qkv": 3072, "txt_in": 3584}),
        ("sd3", {"transformer_blocks.37.attn.to_k": 2432}),
        ("qwen-image", {"transformer_blocks.59.attn.to_k": 3072}),
    ],
)
def test_a_lora_matches_exactly_one_mmdit_family(family_name, layer_sizes):
    shapes = {f"{layer}.lora_A.weight": (4, size) for layer, size in layer_sizes.items()}
    assert [family.name for family in match_families(CheckpointSignature(shapes))] == [family_name]


def test_a_denoiser_that_matches_two_families_is_rejected(flow, monkeypatch):
    class DuplicateSpec(Flux1Spec):
        title = "a duplicate"

    monkeypatch.setattr(model_loader, "FAMILIES", (*FAMILIES, DuplicateSpec()))
    with pytest.raises(ModelLoadError, match=r"matches both FLUX\.1 and a duplicate"):
        model_loader.find_family(open_checkpoint("-m", str(flow("flux1-dev")[1])))
