"""Small random checkpoints in the single-file layout, and simulated machines."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from dev import large, synth
from sdcli.cli.parser import parse_arguments
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.clip.config import ClipConfig
from sdcli.options.table import parse_request
from sdcli.planning.hardware_probe import RAM, Device, Machine

GIB = 1 << 30
QUICK_ARGUMENTS = ("-p", "a cat", "--steps", 2, "-W", 64, "-H", 64)

VAE = VaeConfig(4, (8, 8, 16, 16), layers_per_block=1, norm_num_groups=4)
CLIP = ClipConfig(16, 3, 2, 32, quick_gelu=True)
SD1 = {
    synth.UNET: synth.make_unet_config((16, 32), (1, 1), (2, 2), 16, blocks=1, groups=4),
    synth.VAE: VAE,
    synth.CLIP: CLIP,
}
SDXL = {
    synth.UNET: synth.make_unet_config((16, 32), (0, 2), (2, 2), 40, 24 + 6 * 8, blocks=1, groups=4),
    synth.VAE: VAE,
    synth.XL_CLIP_L: CLIP,
    synth.XL_CLIP_G: ClipConfig(24, 3, 2, 32, quick_gelu=False, projection_dim=24),
}
SETTINGS = {
    "unet": {"attention_head_dim": 2, "norm_num_groups": 4, "addition_time_embed_dim": 8},
    "vae": {"norm_num_groups": 4},
    "text_encoder": {"num_attention_heads": 2, "hidden_act": "quick_gelu"},
    "text_encoder_2": {"num_attention_heads": 2},
}


def get_sidecar_path(path):
    return path.with_suffix(".config.json")


def write_checkpoint(parts, path):
    synth.write_checkpoint(parts, path)
    get_sidecar_path(path).write_text(json.dumps(SETTINGS))
    return path


def write_modified_copy(source, path, change, save=save_file):
    """Write a copy of the checkpoint `source` to `path`, after `change` has modified its tensors in place."""
    tensors = load_file(source)
    change(tensors)
    save(tensors, path)
    shutil.copy(get_sidecar_path(source), get_sidecar_path(path))
    return path


def write_sparse(path, shapes):
    large.write_sparse(Path(path), shapes)
    return str(path)


def make_machine(ram=64, gpus=()):
    """Return a machine with `ram` GiB of free RAM, and a GPU for each free size in `gpus`."""
    cards = (Device(f"cuda{n}", "a card", f"cuda{n}", int(free * GIB), True) for n, free in enumerate(gpus))
    return Machine(Device("cpu", "a processor", RAM, int(ram * GIB), accelerated_8bit_format="I8"), tuple(cards))


def build_request(arguments):
    return parse_request(parse_arguments(arguments))
