"""Train the bundled demo model: `python -m dev.train_demo`.

It is SD 1.x with fewer channels, trained through sdcli's networks: first the VAE, then the text encoder,
then the UNet. Each finished stage is saved in the --work directory and is not trained again.
`--dit FILE` trains a small FLUX.1 with the demo's VAE and text encoder instead, for evaluating lossy settings.
"""

import argparse
import json
import math
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from dev import shapes, synth
from sdcli.families.model_loader import recognize_model
from sdcli.kernels.reference import Kernels
from sdcli.networks.autoencoder_kl import model as vae
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.clip.config import CONTEXT_LENGTH, ClipConfig
from sdcli.networks.clip.model import ClipTextModel
from sdcli.networks.unet.model import Context, UNet
from sdcli.nn.scope import Scope, TensorSource
from sdcli.options.models import ModelOptions
from sdcli.options.noise import NUM_TRAIN_TIMESTEPS, TrainingSchedule, compute_sigmas
from sdcli.runtime.tensor_reading import read_into
from sdcli.specs.network_config import NetworkConfig
from sdcli.tokenization.clip import END_TOKEN_ID, START_TOKEN_ID, tokenize_clip_text

Weights = dict[str, Tensor]

NUM_HEADS = 2
VAE = VaeConfig(4, (16, 16, 32, 48), layers_per_block=1, norm_num_groups=4)
CLIP = ClipConfig(hidden_size=32, num_layers=2, num_heads=4, intermediate_size=128, quick_gelu=True)
UNET = synth.make_unet_config((32, 64, 96), (0, 1, 1), (NUM_HEADS,) * 3, CLIP.hidden_size, blocks=1, groups=8)
DIT_TEXT_LENGTH = 16
DIT = {
    "in_channels": 4 * VAE.latent_channels,
    "num_layers": 1,
    "num_single_layers": 3,
    "num_attention_heads": 4,
    "attention_head_dim": 32,
    "axes_dims_rope": (4, 14, 14),
    "joint_attention_dim": 32,
    "pooled_projection_dim": CLIP.hidden_size,
}
IMAGE_COUNT = 6000
LAST_LAYERS = ("out_layers.3.weight", "proj_out.weight", "conv2.weight", "conv_out.weight", "out.2.weight")
TEMPLATES = {
    "a {color} {shape} on a {background} background": 10,
    "{color} {shape} on {background}": 1,
    "a {color} {shape}, {background} background": 1,
    "a {color} {shape}": 1,
    "a {shape}": 0.5,
    "": 2.5,
}
WORDS = (*shapes.COLORS, *shapes.SHAPES)

rng = random.Random(0)


def make_scope(weights: Weights) -> Scope:
    return Scope(TensorSource(weights), Kernels(torch.float32))


def initialize_weights(config: NetworkConfig) -> Weights:
    """Return trainable weights whose residual branches are scaled down, so that the network starts near identity."""
    weights = synth.make_random_weights(config)
    return {
        name: (weight * 0.1 if name.endswith(LAST_LAYERS) else weight).requires_grad_()
        for name, weight in weights.items()
    }


def orthogonalize_matrix(x: Tensor) -> Tensor:
    """Apply Muon's Newton-Schulz iteration to `x` in f32. torch's version uses bf16, which most CPUs emulate."""
    if len(x) > x.shape[1]:
        return orthogonalize_matrix(x.T).T
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def optimize_weights(
    name: str, tensors: Sequence[Tensor], compute_loss: Callable[[float], Tensor], steps: int, learning_rate: float
) -> None:
    """Minimize `compute_loss`, which takes the training progress from 0 to 1, by updating `tensors` in place.

    The hidden matrices use Muon, which needs several times fewer steps here; the other tensors use Adam.
    """
    hidden_matrices = [
        tensor
        for tensor in tensors
        if tensor.ndim > 1 and min(tensor.shape[:2]) >= 16 and len(tensor) < 1000 and len(tensor) != CONTEXT_LENGTH
    ]
    momenta = {tensor: torch.zeros_like(tensor) for tensor in hidden_matrices}
    adam = torch.optim.Adam([tensor for tensor in tensors if tensor not in momenta], learning_rate, fused=True)
    start_time, losses = time.monotonic(), []
    for step in range(steps):
        adam.param_groups[0]["lr"] = current_rate = learning_rate * min((step + 1) / 30, 1, 1.5 * (1 - step / steps))
        for tensor in tensors:
            tensor.grad = None
        loss = compute_loss(step / steps)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        adam.step()
        for tensor, momentum in momenta.items():
            direction = orthogonalize_matrix(tensor.grad.lerp(momentum.lerp_(tensor.grad, 0.05), 0.95).flatten(1))
            update_scale = 0.2 * math.sqrt(max(direction.shape))  # matches the magnitude of an Adam step
            tensor.data.mul_(1 - 0.01 * current_rate).sub_(
                direction.reshape(tensor.shape), alpha=current_rate * update_scale
            )
        losses.append(loss.item())
        if (step + 1) % 50 == 0:
            print(
                f"{name} {step + 1}/{steps}: {np.mean(losses[-50:]):.4f}, {time.monotonic() - start_time:.0f} s",
                flush=True,
            )


def draw_images(scenes: Sequence[shapes.Scene], size: int = shapes.SIZE) -> Tensor:
    return torch.from_numpy(np.stack([shapes.draw_scene(scene, rng, size) for scene in scenes])) / 127.5 - 1


def train_vae(steps: int) -> Weights:
    weights = initialize_weights(VAE)
    encode, decode = vae.build_encoder(make_scope(weights), VAE), vae.build_decoder(make_scope(weights), VAE)

    def compute_loss(progress: float) -> Tensor:
        count, size = (8, 64) if progress < 0.75 else (4, shapes.SIZE)  # small images train faster
        images = draw_images([shapes.sample_scene(rng) for _ in range(count)], size)
        mean, log_variance = encode(images).chunk(2, dim=-1)
        log_variance = log_variance - 4
        decoded = decode(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        kl_divergence = (mean**2 + log_variance.exp() - 1 - log_variance).mean() / 2
        return F.l1_loss(decoded, images) + F.mse_loss(decoded, images) + 3e-3 * kl_divergence

    optimize_weights("vae", list(weights.values()), compute_loss, steps, 4e-3)
    weights["quant_conv.bias"].data[VAE.latent_channels :] -= 4
    return weights


def make_caption(scene: shapes.Scene) -> tuple[list[int], list[int]]:
    """Return the padded token IDs of a random caption for `scene`, and labels for color, shape and background.

    A label is an index into `WORDS`, or `len(WORDS)` if the caption omits that attribute.
    """
    template = rng.choices(list(TEMPLATES), list(TEMPLATES.values()))[0]
    token_ids = tokenize_clip_text(template.format(**scene._asdict()))
    if rng.random() < 0.25:  # unknown words around the description must change nothing
        before, after = ([rng.randrange(START_TOKEN_ID) for _ in range(rng.randrange(5))] for _ in range(2))
        token_ids = before + token_ids + after
    labels = [WORDS.index(word) if f"{{{key}}}" in template else len(WORDS) for key, word in scene._asdict().items()]
    return [START_TOKEN_ID, *token_ids] + [END_TOKEN_ID] * (CONTEXT_LENGTH - 1 - len(token_ids)), labels


def make_caption_batch(scenes: Sequence[shapes.Scene]) -> tuple[Tensor, Tensor]:
    token_ids, labels = zip(*map(make_caption, scenes), strict=True)
    return torch.tensor(token_ids), torch.tensor(labels)


def train_text_encoder(steps: int) -> Weights:
    """Train every end token to encode the whole caption, so that the UNet has a signal from its first step."""
    weights = initialize_weights(CLIP)
    weights["embeddings.token_embedding.weight"].data *= 0.3
    clip = ClipTextModel(make_scope(weights), CLIP, CLIP.num_layers)
    class_count = len(WORDS) + 1

    def compute_loss(progress: float) -> Tensor:
        token_ids, labels = make_caption_batch([shapes.sample_scene(rng) for _ in range(32)])
        states = clip.final_norm(clip(token_ids))[..., : 3 * class_count]
        target = (3 * F.one_hot(labels, class_count) - 0.3).flatten(1)[:, None]
        return ((states - target) ** 2)[token_ids == END_TOKEN_ID].mean()

    optimize_weights("text", list(weights.values()), compute_loss, steps, 5e-3)
    return weights


@torch.no_grad()
def encode_images(vae_weights: Weights, scenes: Sequence[shapes.Scene]) -> Tensor:
    encode = vae.build_encoder(make_scope(vae_weights), VAE)
    batches = [encode(draw_images(scenes[start : start + 8])) for start in range(0, len(scenes), 8)]
    return torch.cat(batches)[..., : VAE.latent_channels]


def train_unet(steps: int, scenes: Sequence[shapes.Scene], latents: Tensor, text_weights: Weights) -> Weights:
    weights = initialize_weights(UNET)
    unet, clip = UNet(make_scope(weights), UNET), ClipTextModel(make_scope(text_weights), CLIP, CLIP.num_layers)
    sigmas = torch.tensor(compute_sigmas(TrainingSchedule()))

    def compute_loss(progress: float) -> Tensor:
        indices = rng.sample(range(len(scenes)), 32)
        with torch.no_grad():
            text = clip.final_norm(clip(make_caption_batch([scenes[index] for index in indices])[0]))
        timestep = (torch.rand(len(indices)) ** 0.75 * NUM_TRAIN_TIMESTEPS).long().clamp(max=NUM_TRAIN_TIMESTEPS - 1)
        sigma = sigmas[timestep][:, None, None, None]
        noise = torch.randn_like(latents[indices])
        input_scale = (sigma**2 + 1).sqrt()
        predicted = unet(
            (latents[indices] + sigma * noise) / input_scale, unet.encode_timestep(timestep), Context([text])
        )
        # The layout is decided at high noise, which the unweighted noise loss almost ignores.
        return ((predicted - noise) ** 2 * input_scale**1.5).mean()

    optimize_weights("unet", list(weights.values()), compute_loss, steps, 3e-3)
    return weights


def train_dit(steps: int, path: Path) -> None:
    """Train a small FLUX.1 and save it to `path`. It uses diffusers' network, which accepts batches; T5 is random."""
    import diffusers
    import transformers

    from dev.pipelines import build_subword_tokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    demo = recognize_model(ModelOptions(model="demo"))
    vae_weights, text_weights = (
        {name: read_into(torch.empty(tensor.shape), tensor) for name, tensor in demo.parts[role].tensors.items()}
        for role in ("vae", "clip_l")
    )
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "feed_forward_proj": "gated-gelu"}
    clip, t5 = (
        ClipTextModel(make_scope(text_weights), CLIP, CLIP.num_layers),
        transformers.T5EncoderModel(transformers.T5Config(**sizes)),
    )
    scenes = [shapes.sample_scene(rng) for _ in range(IMAGE_COUNT)]
    unique_scenes = list(dict.fromkeys(scenes))
    with torch.no_grad():
        token_ids = build_subword_tokenizer("T5")(
            [scene.prompt for scene in unique_scenes], padding="max_length", max_length=DIT_TEXT_LENGTH
        ).input_ids
        text_embeddings = t5.eval()(torch.tensor(token_ids))[0].to(device)
        sequences = (
            torch.tensor([[START_TOKEN_ID, *tokenize_clip_text(scene.prompt), END_TOKEN_ID]]) for scene in unique_scenes
        )
        pooled_embeddings = torch.cat([clip.final_norm(clip(sequence))[:, -1] for sequence in sequences]).to(device)
    latents = encode_images(vae_weights, scenes).permute(0, 3, 1, 2) / demo.traits.latent.std[0]
    tokens = diffusers.FluxPipeline._pack_latents(latents.contiguous(), *latents.shape).to(device)
    image_ids = diffusers.FluxPipeline._prepare_latent_image_ids(1, *[latents.shape[2] // 2] * 2, device, torch.float32)
    scene_indices = torch.tensor([unique_scenes.index(scene) for scene in scenes], device=device)
    network = diffusers.FluxTransformer2DModel(**DIT).to(device)

    def compute_loss(progress: float) -> Tensor:
        indices = torch.randint(len(scenes), (32,), device=device)
        sigma, noise = torch.rand(len(indices), device=device) ** 0.75, torch.randn_like(tokens[indices])
        x, batch_scene_indices = torch.lerp(tokens[indices], noise, sigma[:, None, None]), scene_indices[indices]
        predicted = network(
            x,
            text_embeddings[batch_scene_indices],
            pooled_embeddings[batch_scene_indices],
            sigma,
            image_ids,
            image_ids.new_zeros(DIT_TEXT_LENGTH, 3),
        ).sample
        return F.mse_loss(predicted, noise - tokens[indices])

    optimize_weights("dit", list(network.parameters()), compute_loss, steps, 3e-3)
    tensors = {f"model.diffusion_model.{name}": tensor for name, tensor in network.state_dict().items()}
    tensors |= {f"text_encoders.t5xxl.transformer.{name}": tensor for name, tensor in t5.named_parameters()}
    tensors |= synth.convert_to_original_layout(
        {synth.VAE: vae_weights, "text_encoders.clip_l.transformer.": text_weights}
    )
    save_file({name: tensor.detach().cpu().half() for name, tensor in tensors.items()}, path)
    settings = dict(demo.sources["model"].settings, transformer=DIT, scheduler={"shift": 2})
    settings["vae"] = {**settings["vae"], "shift_factor": 1e-9}
    path.with_suffix(".config.json").write_text(json.dumps(settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/demo-training"))
    parser.add_argument("--output", type=Path, default=Path("sdcli/demo"))
    parser.add_argument("--vae-steps", type=int, default=1600)
    parser.add_argument("--unet-steps", type=int, default=2000)
    parser.add_argument("--dit", type=Path, metavar="FILE")
    parser.add_argument("--dit-steps", type=int, default=1500)
    options = parser.parse_args()
    if options.dit:
        torch.manual_seed(0)
        return train_dit(options.dit_steps, options.dit)
    for directory in (options.work, options.output):
        directory.mkdir(parents=True, exist_ok=True)

    def run_stage(name: str, train: Callable[[], Weights]) -> Weights:
        path = options.work / f"{name}.safetensors"
        rng.seed(name)
        torch.manual_seed(0)
        if not path.exists():
            save_file({key: tensor.detach().contiguous() for key, tensor in train().items()}, path)
        return load_file(path)

    scenes = [shapes.sample_scene(rng) for _ in range(IMAGE_COUNT)]
    vae_weights = run_stage("vae", lambda: train_vae(options.vae_steps))
    text_weights = run_stage("text", lambda: train_text_encoder(800))
    latents = run_stage("latents", lambda: {"latents": encode_images(vae_weights, scenes)})["latents"]
    scale = round(1 / math.sqrt(latents.square().mean()), 4)
    unet_weights = run_stage("unet", lambda: train_unet(options.unet_steps, scenes, latents * scale, text_weights))

    tensors = synth.convert_to_original_layout(
        {synth.UNET: unet_weights, synth.VAE: vae_weights, synth.CLIP: text_weights}
    )
    save_file({name: tensor.half() for name, tensor in tensors.items()}, options.output / "demo.safetensors")
    settings = {
        "unet": {
            "attention_head_dim": NUM_HEADS,
            "norm_num_groups": UNET.norm_num_groups,
            "sample_size": shapes.SIZE // VAE.stride,
        },
        "vae": {"norm_num_groups": VAE.norm_num_groups, "scaling_factor": scale},
        "text_encoder": {"num_attention_heads": CLIP.num_heads, "hidden_act": "quick_gelu"},
        "scheduler": {"prediction_type": "epsilon"},
    }
    (options.output / "demo.config.json").write_text(json.dumps(settings, indent=2) + "\n")


if __name__ == "__main__":
    main()
