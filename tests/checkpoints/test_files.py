import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dev import synth
from dev.compare import compute_psnr
from sdcli.checkpoints.files import read_weights
from sdcli.runtime.tensor_reading import read_tensor
from tests import tiny

IDENTICAL_PSNR = float("inf")
BIAS = f"{synth.UNET}time_embed.0.bias"


def save_legacy_pickle(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


@pytest.mark.parametrize("save", [torch.save, save_legacy_pickle])
def test_pickle_is_loaded_without_executing_code(sdcli, sd1, save):
    def save_with_trainer_state(tensors, path):
        save({"state_dict": tensors, "callbacks": {RunsCode: RunsCode()}, "epoch": 3}, path)

    pickled = tiny.write_modified_copy(sd1, Path("model.ckpt"), lambda _: None, save_with_trainer_state)
    assert compute_psnr(sdcli.render_image("-m", pickled), sdcli.render_image("-m", sd1)) == IDENTICAL_PSNR
    assert not Path("code-ran").exists()


@pytest.mark.parametrize("save", [torch.save, save_legacy_pickle])
def test_pickled_views_and_dtypes_are_read_exactly(save):
    base = torch.randn(6, 8)
    tensors = {
        "transposed": base.T,
        "slice": base[2:5, 1::2],
        "parameter": torch.nn.Parameter(base.bfloat16()),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0),
    }
    save(tensors, "a.pt")
    index = read_weights(Path("a.pt")).tensors
    torch.testing.assert_close({name: read_tensor(ref) for name, ref in index.items()}, tensors, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_every_float_type_is_read_exactly(sdcli, sd1, dtype):
    def write_cast_model(*types):
        def modify_tensors(tensors):
            for cast_dtype in types:
                tensors.update({name: tensor.to(cast_dtype) for name, tensor in tensors.items()})

        return tiny.write_modified_copy(sd1, Path(f"{len(types)}.safetensors"), modify_tensors)

    assert (
        compute_psnr(
            sdcli.render_image("-m", write_cast_model(dtype)),
            sdcli.render_image("-m", write_cast_model(dtype, torch.float32)),
        )
        == IDENTICAL_PSNR
    )


def test_shard_index_loads_all_shards_and_rejects_missing_or_external_ones(sdcli, sd1):
    tensors = load_file(sd1)
    weight_map = {name: f"part-{tensor_index % 3}.safetensors" for tensor_index, name in enumerate(tensors)}
    for shard_name in set(weight_map.values()):
        save_file({name: tensor for name, tensor in tensors.items() if weight_map[name] == shard_name}, shard_name)
    index = Path("sharded.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": weight_map}))
    shutil.copy(tiny.get_sidecar_path(sd1), tiny.get_sidecar_path(index))
    assert compute_psnr(sdcli.render_image("-m", index), sdcli.render_image("-m", sd1)) == IDENTICAL_PSNR
    Path("part-1.safetensors").unlink()
    assert "part-1.safetensors" in sdcli.expect_failure("-m", index)
    index.write_text(json.dumps({"weight_map": {"a": "../elsewhere.safetensors"}}))
    assert "outside its directory" in sdcli.expect_failure("-m", index)


@pytest.mark.parametrize("save", [save_file, torch.save, save_legacy_pickle])
@pytest.mark.parametrize("kept_size", [0, 5, 200, 0.5, -1])
def test_truncated_file_is_reported_as_incomplete(sdcli, sd1, save, kept_size):
    path = tiny.write_modified_copy(sd1, Path("model.bin"), lambda _: None, save)
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_size * len(content)) if isinstance(kept_size, float) else kept_size])
    assert "incomplete" in sdcli.expect_failure("-m", path)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "not a model file"),
        (b"\x10" + bytes(7) + b'{"a": {"b": 1}} ', "damaged"),
    ],
)
def test_non_model_file_is_identified_in_error(sdcli, content, expected_message):
    Path("model.safetensors").write_bytes(content)
    assert expected_message in sdcli.expect_failure("-m", "model.safetensors")


def test_missing_model_is_reported(sdcli):
    assert "absent.safetensors was not found" in sdcli.expect_failure("-m", "absent.safetensors")
    assert "contains no model" in sdcli.expect_failure("-m", ".")
    assert "no model was given" in sdcli.expect_failure()


@pytest.mark.parametrize(
    ("modify_tensors", "expected_message"),
    [
        (lambda tensors: tensors.pop(BIAS), "lacks the tensor time_embed.0.bias"),
        (lambda tensors: tensors.update({BIAS: torch.zeros(3)}), "of shape [3]"),
        (lambda tensors: tensors.update({BIAS: tensors[BIAS].to(torch.int8)}), "quantized"),
        (lambda tensors: tensors.update({f"{synth.UNET}out.2.weight_zero": torch.ones(1)}), "out.2.weight_zero"),
    ],
)
def test_missing_misshapen_or_unsupported_tensor_is_an_error(sdcli, sd1, modify_tensors, expected_message):
    assert expected_message in sdcli.expect_failure(
        "-m", tiny.write_modified_copy(sd1, Path("model.safetensors"), modify_tensors)
    )


@pytest.mark.parametrize(
    "name",
    [
        "extra",
        f"{synth.UNET}time_embedding.cond_proj.weight",
        "cond_stage_model.model.text_projection",
        "cond_stage_model.transformer.final_layer_norm.bias",
    ],
)
def test_unexpected_tensor_warns_and_does_not_change_image(sdcli, sd1, name):
    path = tiny.write_modified_copy(
        sd1, Path("model.safetensors"), lambda tensors: tensors.update({name: torch.ones(16)})
    )
    assert "[WARN" in sdcli.expect_success("-m", path, "--dry-run").err
    assert compute_psnr(sdcli.render_image("-m", path), sdcli.render_image("-m", sd1)) == IDENTICAL_PSNR


def test_encoder_of_another_family_in_merged_checkpoint_is_ignored(sdcli, sd1, sdxl):
    unused_encoder = {name: -tensor for name, tensor in load_file(sd1).items() if name.startswith(synth.CLIP)}
    path = tiny.write_modified_copy(sdxl, Path("model.safetensors"), lambda tensors: tensors.update(unused_encoder))
    assert compute_psnr(sdcli.render_image("-m", path), sdcli.render_image("-m", sdxl)) == IDENTICAL_PSNR


def test_nested_state_dict_is_unwrapped(sdcli, sd1):
    def save(tensors, path):
        torch.save({"model": {"state_dict": tensors}, "ema": {BIAS: torch.ones(1)}}, path)

    assert (
        compute_psnr(
            sdcli.render_image("-m", tiny.write_modified_copy(sd1, Path("a.pt"), lambda _: None, save)),
            sdcli.render_image("-m", sd1),
        )
        == IDENTICAL_PSNR
    )


@pytest.mark.parametrize("save", [save_file, torch.save, save_legacy_pickle])
def test_corrupted_header_never_raises_unexpected_error(sdcli, sd1, save):
    path, rng = tiny.write_modified_copy(sd1, Path("model.bin"), lambda _: None, save), random.Random(0)
    content = path.read_bytes()
    for _ in range(40):
        damaged = bytearray(content)
        damaged[rng.randrange(30_000)] = rng.choice(b"0189_.\x00\xff")
        path.write_bytes(damaged)
        outcome = sdcli("-m", path, "--dry-run")
        assert outcome.status in (0, 1) and "unexpected " not in outcome.err.replace("unexpected MARK", "")
