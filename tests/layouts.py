"""Rewrites a small diffusers directory in the upstream and ComfyUI file layouts.

The names come from sdcli's key maps, which tests/families tests against diffusers' converters at full size.
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from dev import synth
from sdcli.families.model_loader import recognize_model
from sdcli.options.models import ModelOptions
from sdcli.runtime.tensor_reading import read_into


def _load_upstream_tensors(part):
    # Text encoders and Qwen-Image's transformer have the same names everywhere.
    if part.role.component == "te" or getattr(part.config, "has_text_norm", False):
        return load_file(next((part.source.path / part.role.subdirectory).glob("*.safetensors")))
    tensors = {name: read_into(torch.empty(tensor.shape), tensor) for name, tensor in part.tensors.items()}
    return synth.convert_to_upstream(part.config, tensors)


def _get_size_settings(part):
    """Return the settings of `part` without those that the loader must infer for upstream files."""
    return {key: value for key, value in part.settings.items() if not re.search("_factor|latents_|zero_cond", key)}


def _list_parts(directory):
    return [
        part
        for part in recognize_model(ModelOptions(model=str(directory))).parts.values()
        if not part.role.shares_file_with
    ]


def _save_with_sidecar(tensors, path, settings):
    path.parent.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    path.with_suffix(".config.json").write_text(json.dumps(settings))
    return path


def write_split_files(directory, output_directory):
    """Write one file for each part to `output_directory`, and return the paths by flag."""
    return {
        part.role.flag: _save_with_sidecar(
            _load_upstream_tensors(part),
            output_directory / f"{directory.name}-{part.role.name}.safetensors",
            {part.role.subdirectory: _get_size_settings(part)},
        )
        for part in _list_parts(directory)
    }


def write_prefixed_copy(path, prefix):
    settings = json.loads(path.with_suffix(".config.json").read_text())
    tensors = {prefix + name: tensor for name, tensor in load_file(path).items()}
    return _save_with_sidecar(tensors, path.with_name(f"prefixed-{path.name}"), settings)


def write_all_in_one(directory, output_directory):
    parts = _list_parts(directory)
    tensors = {
        part.role.prefixes[0] + name: tensor for part in parts for name, tensor in _load_upstream_tensors(part).items()
    }
    return _save_with_sidecar(
        tensors,
        output_directory / f"{directory.name}.safetensors",
        {part.role.subdirectory: _get_size_settings(part) for part in parts},
    )
