"""Helpers that create random adapters and compute their expected deltas."""

import torch
from safetensors.torch import save_file

from sdcli.adapters.lora_loader import attach_loras
from sdcli.families.model_loader import recognize_model
from sdcli.options.adapters import AdapterOptions
from sdcli.options.models import ModelOptions
from sdcli.options.prompt import parse_prompt
from sdcli.runtime.tensor_reading import read_into

KOHYA_SUFFIXES, PEFT_SUFFIXES = (".lora_down.weight", ".lora_up.weight"), (".lora_A.weight", ".lora_B.weight")


def sample_noise(*shape):
    return 0.2 * torch.randn(shape)


def create_lora_layer(module, shape, suffixes=KOHYA_SUFFIXES, alpha=None, rank=3):
    """Return the tensors of a random LoRA for `module`, and the delta that they add to a weight of `shape`."""
    down, up = sample_noise(rank, *shape[1:]), sample_noise(shape[0], rank, *[1] * (len(shape) - 2))
    tensors = {module + suffixes[0]: down, module + suffixes[1]: up}
    if alpha:
        tensors[f"{module}.alpha"] = torch.tensor(alpha)
    return tensors, (up.flatten(1) @ down.flatten(1)).view(shape) * (alpha / rank if alpha else 1)


def save_adapter(name, tensors, **metadata):
    save_file(
        {key: value.detach().contiguous().clone() for key, value in tensors.items()}, f"{name}.safetensors", metadata
    )


def open_model(tags="", options=None, **files):
    model = recognize_model(ModelOptions(**{flag: str(path) for flag, path in files.items()}))
    return attach_loras(model, parse_prompt(tags).loras, AdapterOptions(**options or {}))


def read_values(tensor):
    return read_into(torch.empty(tensor.shape), tensor)


def assert_same_weights(actual, expected, roles=("diffusion_model",)):
    for role in roles:
        for name, tensor in expected.parts[role].tensors.items():
            torch.testing.assert_close(read_values(actual.parts[role].tensors[name]), read_values(tensor), msg=name)


def compute_delta(tags, name, role="diffusion_model", **files):
    """Return what the LoRAs of `tags` add to one tensor of the model."""
    before, after = (read_values(open_model(text, **files).parts[role].tensors[name]) for text in ("", tags))
    return after - before


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def prefix_keys(module, tensors):
    return {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
