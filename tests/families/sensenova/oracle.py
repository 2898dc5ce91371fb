"""DiffSynth's SenseNova pipeline, small and with random weights."""

import importlib
import json
import sys
from functools import cache
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, Qwen2Tokenizer  # noqa: F401 (imported before torchvision is mocked)

from dev.pipelines import build_subword_tokenizer
from tests.flow_oracles import randomize_weights

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vision_hidden_size": 32,
}
# DiffSynth is installed without its requirements. Text to image uses none of these.
UNUSED_MODULES = ("torchvision", "torchvision.transforms", "modelscope", "diffsynth.core.data")


@cache
def import_pipeline_module():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", lambda function: function)  # only compiles an unused attention function
        for name in UNUSED_MODULES:
            patch.setitem(sys.modules, name, MagicMock(__all__=[], UnifiedDataset=None))
        return importlib.import_module("diffsynth.pipelines.sensenova_u1_image")


def build_pipeline(**settings):
    """Return a pipeline whose images are arrays of unrounded pixel values from 0 to 255."""
    torch.manual_seed(0)
    reference = import_pipeline_module().SenseNovaU1ImagePipeline("cpu", torch.float32)
    reference.dit, reference.tokenizer = (
        randomize_weights(import_pipeline_module().SenseNovaU1DiT(**SIZES | settings)),
        build_subword_tokenizer("Qwen3"),
    )
    reference.dit.fm_modules.fm_head.conv2.weight *= 0.3
    reference.tokenizer.add_tokens(["<IMG_CONTEXT>", "<img>", "</img>"])
    reference.vae_output_to_image = lambda x: ((x[0].permute(1, 2, 0) + 1) * 127.5).clamp(0, 255).numpy()
    return reference


def save_shards(tensors, directory, config=None):
    """Save `tensors` in `directory` as shards with non-consecutive indices, like the published model."""
    directory.mkdir()
    shards = {name: f"model-{1 + 2 * (index % 3):05}-of-00005.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (directory / "config.json").write_text(json.dumps(config or {}))
    return directory
