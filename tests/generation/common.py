import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from sdcli.checkpoints.sources import DEMO_PATH

DEMO_ARGUMENTS = ("-m", "demo", "-W", 64, "-H", 64, "--steps", 2)


def write_jobs(name, *lines):
    Path(name).write_text("".join(f"{json.dumps(line) if isinstance(line, dict) else line}\n" for line in lines))
    return name


def parse_records(outcome):
    return sorted(map(json.loads, outcome.out.splitlines()), key=lambda record: record["line"])


def write_demo_lora(name, seed):
    """A rank-2 LoRA for one attention layer of the demo model."""
    key, weight = next(
        (key, weight) for key, weight in load_file(DEMO_PATH).items() if key.endswith("attn2.to_v.weight")
    )
    module = key.removeprefix("model.").removesuffix(".weight")
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        f"{module}.lora_down.weight": torch.randn(2, weight.shape[1], generator=generator) / 4,
        f"{module}.lora_up.weight": torch.randn(weight.shape[0], 2, generator=generator) / 4,
    }
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, name)


def write_demo_embedding(name, seed):
    table = next(weight for key, weight in load_file(DEMO_PATH).items() if "token_embedding" in key)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    save_file({"emb_params": torch.randn(2, table.shape[1], generator=torch.Generator().manual_seed(seed))}, name)


def write_demo_copy(name, scale=1.0):
    """The demo model, with the output layers of its denoiser and its VAE scaled."""
    tensors = load_file(DEMO_PATH)
    for key in ("model.diffusion_model.out.2.weight", "first_stage_model.decoder.conv_out.weight"):
        tensors[key] = tensors[key] * scale
    save_file(tensors, name)
    Path(name).with_suffix(".config.json").write_bytes(DEMO_PATH.with_suffix(".config.json").read_bytes())
