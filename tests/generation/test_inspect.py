import gzip
import json
import math
import re
import shlex
import struct
from pathlib import Path

import torch
from safetensors.torch import load_file

from sdcli.families.detection import identify_tensors
from tests import published
from tests.tiny import write_sparse

KINDS_BY_PATTERN = {
    "^lora-": "lora",
    "^controlnet-": "controlnet",
    "^embedding-": "embedding",
    "^esrgan-": "upscaler",
    "-vae($|-)": "vae",
    "clip-|t5xxl|qwen3|qwen25vl|gemma|ministral": "text_encoder",
    "connectors|vocoder|upsampler": "other",
    "^(sd|ltx).*single-file|^sensenova": "checkpoint",
    "": "diffusion",
}
FAMILIES_BY_ALIAS = {
    "sd15": "sd1",
    "ltx23": "ltx2",
    "qwen-image-21": "qwen-image-2.1",
    "wan21": "wan",
    "wan22": "wan",
    "sensenova": "sensenova-u1",
    "qwen25vl": "qwen-image",
}
FAMILY_PATTERN = (
    "sd15|sd1|sd2|sdxl|flux1|flux2|chroma|z-image|qwen-image-21|qwen-image|qwen25vl|wan2[12]|ltx23|sensenova"
)
VARIANTS_BY_PATTERN = {
    "inpaint-(single|diffusers-unet)": "inpaint",
    "pix2pix": "pix2pix",
    "refiner": "refiner",
    "^flux1-schnell": "schnell",
}


def test_every_manifest_with_shapes_is_identified(shared):
    checked_count = 0
    for path in sorted((shared / "manifests").glob("*.json.gz")):
        name, tensors = path.name.removesuffix(".json.gz"), json.loads(gzip.decompress(path.read_bytes()))["tensors"]
        if not all("shape" in entry for entry in tensors.values()):
            continue
        identity = identify_tensors({key: tuple(entry["shape"]) for key, entry in tensors.items()})
        assert identity.kind == next(kind for pattern, kind in KINDS_BY_PATTERN.items() if re.search(pattern, name)), (
            name
        )
        if family := re.search(FAMILY_PATTERN, name):
            assert FAMILIES_BY_ALIAS.get(family[0], family[0]) in identity.families, name
            assert identity.family or identity.kind in ("vae", "text_encoder"), name
        for pattern, variant in VARIANTS_BY_PATTERN.items():
            assert not re.search(pattern, name) or identity.variant == variant, name
        assert identity.kind != "checkpoint" or identity.missing == (["--llm"] if identity.family == "ltx2" else []), (
            name
        )
        assert sorted(key for keys in identity.components.values() for key in keys) == sorted(tensors)
        checked_count += 1
    assert checked_count > 70


def test_inspect_reports_a_checkpoints_family_and_component_sizes(sdcli, sdxl):
    report = sdcli.expect_success("-M", "inspect", "-m", sdxl, "--json").json
    assert (report["kind"], report["family"], report["missing"], report["runnable"]) == ("checkpoint", "sdxl", [], True)
    vae = [tensor for name, tensor in load_file(sdxl).items() if name.startswith("first_stage_model.")]
    count = sum(tensor.numel() for tensor in vae)
    assert report["components"]["vae"] == {"tensors": len(vae), "parameters": count, "bytes": 2 * count}


def test_a_complete_denoiser_is_runnable_and_lists_its_missing_parts(sdcli):
    path = write_sparse("a.safetensors", published.build_original_shapes(published.CHROMA))
    report = sdcli.expect_success("-M", "inspect", "-m", path, "--json").json
    Path(path).unlink()
    assert (report["family"], report["missing"], report["runnable"]) == ("chroma", ["--t5xxl", "--vae"], True)


def test_the_suggested_command_runs(sdcli):
    sdcli.expect_success(
        *shlex.split(sdcli.expect_success("-M", "inspect", "-m", "demo", "--json").json["command"])[1:], "--steps", 1
    )


def test_pickled_embeddings_and_upscalers_are_identified(sdcli):
    torch.save({"string_to_token": {"*": 265}, "string_to_param": {"*": torch.zeros(4, 1024)}}, "a.pt")
    assert "an embedding for SD 2.x" in sdcli.expect_success("-M", "inspect", "-m", "a.pt").out
    torch.save({"params_ema": {"body.0.rdb1.conv1.weight": torch.zeros(32, 64, 3, 3)}}, "b.pth")
    assert "an upscaler" in sdcli.expect_success("-M", "inspect", "-m", "b.pth").out


def test_a_gguf_denoiser_is_identified_and_rejected_if_truncated(sdcli):
    def pack_string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    shapes = {"double_blocks.0.img_attn.qkv.weight": (32, 3072), "guidance_in.in_layer.weight": (8, 32), "x": (2, 16)}
    header, offset = (
        b"GGUF"
        + struct.pack("<IQQ", 3, 3, 1)
        + pack_string("tokens")
        + struct.pack("<IIQ", 9, 8, 1)
        + pack_string("a"),
        0,
    )
    for name, shape in shapes.items():
        header += pack_string(name) + struct.pack("<IQQIQ", 2, *shape[::-1], 1, offset)
        offset += 2 * math.prod(shape)
    Path("a.gguf").write_bytes(header + bytes(-len(header) % 32 + offset))
    report = sdcli.expect_success("-M", "inspect", "-m", "a.gguf", "--json").json
    assert (report["kind"], report["family"], report["variant"]) == ("diffusion", "flux1", "dev")
    assert not report["runnable"]  # three tensors are not a network
    assert (
        report["missing"] == ["--clip_l", "--t5xxl", "--vae"] and report["components"]["diffusion"]["bytes"] == offset
    )
    for length in (40, len(header) + 99, -9):
        Path("b.gguf").write_bytes(Path("a.gguf").read_bytes()[:length])
        assert "incomplete" in sdcli.expect_failure("-M", "inspect", "-m", "b.gguf")
