"""The scale of LoRAs whose alpha is in the header or in PEFT's configuration."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch

from sdcli.adapters.lora_loader import list_lora_files
from sdcli.errors import SdcliError
from sdcli.options.adapters import AdapterOptions
from sdcli.options.prompt import parse_prompt
from tests.adapters.files import (
    KOHYA_SUFFIXES,
    PEFT_SUFFIXES,
    assert_close,
    assert_same_weights,
    compute_delta,
    create_lora_layer,
    open_model,
    sample_noise,
    save_adapter,
)

MODULE, FLAT_MODULE, WEIGHT = "time_embedding.linear_1", "lora_unet_time_embed_0", "time_embed.0.weight"
PEFT_MODULE = f"base_model.model.{MODULE}"


def create_header(**settings):
    return {"lora_adapter_metadata": json.dumps(settings)}


def write_config(**settings):
    Path("adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings))


@pytest.mark.parametrize(
    ("module", "suffixes", "header", "expected_scale"),
    [
        (PEFT_MODULE, PEFT_SUFFIXES, {"alpha": "8"}, 2),
        (PEFT_MODULE, PEFT_SUFFIXES, {"alpha": "8", "baked_scale": "2"}, 1),
        (MODULE, PEFT_SUFFIXES, create_header(r=4, lora_alpha=2), 0.5),
        (MODULE, PEFT_SUFFIXES, create_header(r=4, lora_alpha=2) | {"alpha": "8"}, 0.5),
        (MODULE, PEFT_SUFFIXES, create_header(**{"unet.lora_alpha": 2}), 0.5),
        (f"unet.{MODULE}", PEFT_SUFFIXES, create_header(**{"unet.lora_alpha": 6, "unet.use_rslora": True}), 3),
        (f"unet.{MODULE}", PEFT_SUFFIXES, create_header(**{"text_encoder.lora_alpha": 8}), 1),
        (
            f"unet.{MODULE}",
            PEFT_SUFFIXES,
            create_header(**{"unet.lora_alpha": 8, "unet.alpha_pattern": {"^time.*_1": 1}}),
            0.25,
        ),
        (
            f"unet.{MODULE}",
            PEFT_SUFFIXES,
            create_header(**{"unet.lora_alpha": 8, "unet.alpha_pattern": {"ear_1": 1}}),
            2,
        ),
        (FLAT_MODULE, KOHYA_SUFFIXES, {"ss_network_alpha": "2.0", "ss_network_dim": "4"}, 0.5),
        (FLAT_MODULE, KOHYA_SUFFIXES, {"ss_network_alpha": "2.0", "ss_network_dim": "32"}, 1),  # resized after training
        (FLAT_MODULE, KOHYA_SUFFIXES, {"ss_network_alpha": "Dynamic", "ss_network_dim": "Dynamic"}, 1),
        (
            f"unet.{MODULE}",
            PEFT_SUFFIXES,
            {"ss_network_alpha": "2.0", "ss_network_dim": "4"},
            1,
        ),  # converted after training
    ],
)
def test_header_metadata_sets_the_scale(sd1, module, suffixes, header, expected_scale):
    tensors, delta = create_lora_layer(module, (64, 16), suffixes, rank=4)
    save_adapter("ink", tensors, **header)
    assert_close(compute_delta("<lora:ink>", WEIGHT, model=sd1), expected_scale * delta)


def test_alpha_tensor_overrides_every_declared_alpha(sd1):
    tensors, delta = create_lora_layer(FLAT_MODULE, (64, 16), alpha=1.0, rank=4)
    save_adapter("adapter_model", tensors, alpha="8", ss_network_alpha="8")
    write_config()
    assert_close(compute_delta("<lora:adapter_model>", WEIGHT, model=sd1), delta)


def test_convolutions_use_kohya_conv_alpha(sd1):
    tensors, delta = create_lora_layer("lora_unet_input_blocks_0_0", (16, 4, 3, 3), rank=2)
    arguments = json.dumps({"conv_dim": "2", "conv_alpha": "1"})
    save_adapter("ink", tensors, ss_network_alpha="8", ss_network_dim="4", ss_network_args=arguments)
    assert_close(compute_delta("<lora:ink>", "input_blocks.0.0.weight", model=sd1), delta / 2)


def test_declared_alpha_scales_factor_biases_but_not_differences(sd1):
    tensors, _ = create_lora_layer(MODULE, (64, 16), PEFT_SUFFIXES, rank=4)
    biases = {"lora_A.bias": sample_noise(4), "lora_B.bias": sample_noise(64), "diff_b": sample_noise(64)}
    save_adapter("ink", tensors | {f"{MODULE}.{suffix}": bias for suffix, bias in biases.items()}, alpha="8")
    factor_bias = tensors[MODULE + PEFT_SUFFIXES[1]] @ biases["lora_A.bias"] + biases["lora_B.bias"]
    assert_close(compute_delta("<lora:ink>", "time_embed.0.bias", model=sd1), 2 * factor_bias + biases["diff_b"])


PATTERNS = {
    "target_modules": ["to_q", "to_k", "to_v"],
    "rank_pattern": {"to_k": 2},
    "alpha_pattern": {r"^single.*\.to_v": 1},
}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=3, lora_alpha=5, **PATTERNS),
        peft.LoraConfig(r=3, lora_alpha=5, use_rslora=True, lora_bias=True, **PATTERNS),
        peft.LoHaConfig(r=3, alpha=5, **PATTERNS),
        peft.LoKrConfig(r=16, alpha=5, **PATTERNS),
    ],
    ids=["lora", "rslora", "loha", "lokr"],
)
def test_saved_peft_adapter_equals_pefts_merge(flow, config):
    pipeline, directory = flow("flux1-dev")
    network = peft.get_peft_model(copy.deepcopy(pipeline.transformer), config)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data = sample_noise(*parameter.shape)
    network.save_pretrained("adapter")
    network.merge_and_unload().save_pretrained("merged")
    actual = open_model("<lora:adapter/adapter_model>", model=directory)
    assert_same_weights(actual, open_model(model=directory, diffusion_model="merged"))


@pytest.mark.parametrize(
    ("module", "rank", "has_owner", "expected_scale"),
    [(PEFT_MODULE, 4, False, 2), (PEFT_MODULE, 4, True, 1), (PEFT_MODULE, 2, False, 1), (FLAT_MODULE, 4, False, 1)],
)
def test_config_applies_to_a_renamed_file_but_not_to_unrelated_ones(sd1, module, rank, has_owner, expected_scale):
    tensors, delta = create_lora_layer(module, (64, 16), PEFT_SUFFIXES, rank=rank)
    save_adapter("ink", tensors)
    write_config()
    if has_owner:
        save_adapter("adapter_model", tensors)
    assert_close(compute_delta("<lora:ink>", WEIGHT, model=sd1), expected_scale * delta)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"lora_alpha": "high"}, "lora_alpha is 'high'"),
        ({"lora_alpha": -1}, "lora_alpha is '-1'"),
        ({"r": 8}, "the rank 8, but in adapter_model.safetensors it is 4"),
        ({"alpha_pattern": [1]}, "set it to a JSON object"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "too complex"),
        ({"alpha_pattern": {"[": 1}}, "invalid"),
        ({"init_lora_weights": "pissa_niter_4"}, "needs a modified base model"),
    ],
)
def test_invalid_config_is_rejected(sd1, settings, expected_message):
    save_adapter("adapter_model", create_lora_layer(PEFT_MODULE, (64, 16), PEFT_SUFFIXES, rank=4)[0])
    write_config(**settings)
    with pytest.raises(SdcliError, match=f"adapter_config.json.*{expected_message}"):
        open_model("<lora:adapter_model>", model=sd1)


def test_invalid_header_alpha_is_rejected(sd1):
    save_adapter("ink", create_lora_layer(MODULE, (64, 16))[0], alpha="nan")
    with pytest.raises(SdcliError, match="the header's alpha is 'nan'"):
        open_model("<lora:ink>", model=sd1)


def test_every_file_that_a_tag_reads_is_listed():
    for name in ("adapter_model", "idle"):
        save_adapter(name, {"unread": torch.zeros(1)})
    write_config()
    tags = parse_prompt("<lora:adapter_model><lora:idle:0>").loras
    expected_names = {"adapter_model.safetensors", "adapter_config.json", "idle.safetensors"}
    assert list_lora_files(tags, AdapterOptions()) == set(map(Path, expected_names))
    assert list_lora_files(tags[1:], AdapterOptions()) == {Path("idle.safetensors")}


@pytest.mark.parametrize("name", ["ink.safetensors", "ink.gguf"])
def test_converted_peft_lora_keeps_its_alpha(sdcli, sd1, name):
    tensors, delta = create_lora_layer(PEFT_MODULE, (64, 16), PEFT_SUFFIXES, rank=4)
    save_adapter("adapter_model", tensors)
    write_config(base_model_name_or_path="/home/name/model")
    sdcli.expect_success("-M", "convert", "-m", "adapter_model.safetensors", "-o", f"converted/{name}")
    assert_close(compute_delta(f"<lora:converted/{name}>", WEIGHT, model=sd1), 2 * delta)
    assert b"/home/name" not in Path("converted", name).read_bytes()
