"""Wan 2.1 and 2.2. Videos and latents are [frames, H, W, C].

A `Condition`'s text is not padded, and its reference is the latent of a first frame that TI2V starts from.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from sdcli.families.wan.conditioning import encode_frame_inputs
from sdcli.families.wan.config import WanConfig
from sdcli.families.wan.model import BranchInputs, WanTransformer, compress_text_padding
from sdcli.kernels.reference import Kernels
from sdcli.networks.mmdit.config import TIME_EMBED_DIM
from sdcli.networks.wan_vae.config import WanVaeConfig
from sdcli.networks.wan_vae.model import build_decoder, build_encoder
from sdcli.nn.layers import get_sinusoidal_embedding
from sdcli.nn.patches import patchify_latent, unpatchify_tokens
from sdcli.nn.rope import compute_axial_rope
from sdcli.nn.scope import Scope
from sdcli.options.prompt import Prompt
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.pipelines.base import (
    Condition,
    Conditioning,
    Denoiser,
    EncodedInputs,
    FrameEncoder,
    PartLoader,
    Pipeline,
    SamplingStage,
    TextEncoder,
    make_text_encoder,
)
from sdcli.pipelines.batching import split_batches
from sdcli.pipelines.text_encoding import encode_t5_tokens, load_t5
from sdcli.planning.memory_strategies import MemoryStrategy
from sdcli.sampling.guidance import ForwardPass
from sdcli.sampling.loop import PredictFunction
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.network_config import Bands
from sdcli.tokenization.subword import (
    T5_END_TOKEN_ID,
    WeightedTokens,
    flatten_prompt,
    make_unweighted_tokens,
    tokenize_text,
)

ROPE_THETA = 10000
HIGH_NOISE_ROLE = "high_noise_diffusion_model"
# Wan was trained on prompts with ASCII quotation marks, and without the fullwidth forms that Chinese text uses.
ASCII_TRANSLATION = {codepoint: codepoint - 0xFEE0 for codepoint in range(0xFF01, 0xFF5F)}
ASCII_TRANSLATION |= dict.fromkeys((0x2BC, *range(0x2018, 0x201C)), ord("'"))
ASCII_TRANSLATION |= dict.fromkeys(range(0x201C, 0x2020), ord('"'))


def tokenize_umt5(prompt: Prompt, max_length: int) -> WeightedTokens:
    text = flatten_prompt(prompt)
    tokens = tokenize_text(text._replace(characters=text.characters.translate(ASCII_TRANSLATION)), "UMT5")
    return tokens.truncate_tokens(max_length - 1).concat_tokens(make_unweighted_tokens([T5_END_TOKEN_ID]))


def get_high_noise_sampling(settings: GenerationSettings) -> SamplingSettings:
    assert settings.video and settings.video.high_noise
    return settings.video.high_noise


def count_high_noise_steps(settings: GenerationSettings, sigmas: Sequence[float]) -> int:
    """Return --high-noise-steps, or else the number of steps that start at or above --moe-boundary."""
    video = settings.video
    assert video
    return video.high_noise_steps or sum(sigma >= video.boundary for sigma in sigmas[:-1])


class WanPipeline(Pipeline):
    def load_text_encoder(self, load: PartLoader, batch_settings: Sequence[GenerationSettings]) -> TextEncoder:
        umt5 = load_t5(load, self.parts["t5xxl"])
        return make_text_encoder(
            lambda prompt: Condition(
                encode_t5_tokens(umt5, tokenize_umt5(prompt, self.traits.text.require_max_tokens()))
            )
        )

    def load_autoencoder(self, scope: Scope, bands: Bands | None, is_decoder: bool) -> Callable[[Tensor], Tensor]:
        return (build_decoder if is_decoder else build_encoder)(scope, self.parts["vae"].get_config(WanVaeConfig))

    def _create_branch(
        self, kernels: Kernels, config: WanConfig, condition: Condition, conditioning: Conditioning
    ) -> BranchInputs:
        video, image_embeds = conditioning.settings.video, conditioning.image_conditioning.image_embeds
        assert video
        text, bias = map(
            kernels.cast_to_device, compress_text_padding(condition.text, self.traits.text.require_max_tokens())
        )
        concat_tokens = (
            None
            if condition.concat_conditioning is None
            else kernels.cast_to_device(patchify_latent(condition.concat_conditioning))
        )
        return BranchInputs(
            text,
            bias,
            image_embeddings=None if image_embeds is None else kernels.cast_to_device(image_embeds.flatten(0, 1)),
            concat_conditioning=None if config.vace_layers else concat_tokens,
            control=concat_tokens if config.vace_layers else None,
            control_strength=video.control_strength,
            num_clean_tokens=sum(latent.shape[:3].numel() // 4 for latent in condition.references),
        )

    def list_sampling_stages(self) -> list[SamplingStage]:
        stages = super().list_sampling_stages()
        if HIGH_NOISE_ROLE not in self.parts:
            return stages
        load_expert = partial(self.load_denoiser, role=HIGH_NOISE_ROLE)
        return [SamplingStage("high_noise", load_expert, get_high_noise_sampling, count_high_noise_steps), *stages]

    def count_total_steps(self, settings: GenerationSettings) -> int:
        assert settings.video
        return settings.sampling.steps + (settings.video.high_noise_steps or 0)

    def encode_video_inputs(self, settings: GenerationSettings, encoder: FrameEncoder) -> EncodedInputs:
        return encode_frame_inputs(settings, encoder)

    def load_denoiser(self, load: PartLoader, strategy: MemoryStrategy, role: str = "diffusion_model") -> Denoiser:
        scope, config = load(self.parts[role]), self.parts[role].get_config(WanConfig)
        network, kernels = WanTransformer(scope, config), scope.kernels

        def bind(conditioning: Conditioning) -> PredictFunction:
            fixed_frames = conditioning.branches[0].references
            branches = [
                self._create_branch(kernels, config, condition, conditioning) for condition in conditioning.branches
            ]

            @cache
            def compute_rope(frame_count: int, height: int, width: int) -> Tensor:
                positions = torch.cartesian_prod(*map(torch.arange, (frame_count, height // 2, width // 2)))
                return kernels.to_device(compute_axial_rope(positions, config.rope_axes_dims, ROPE_THETA))

            def predict(x: Tensor, timestep: float, passes: Sequence[ForwardPass]) -> Tensor:
                tokens = kernels.cast_to_device(patchify_latent(torch.cat([*fixed_frames, x[len(fixed_frames) :]])))
                timestep_embedding = kernels.cast_to_device(
                    get_sinusoidal_embedding(torch.tensor([timestep, 0]), TIME_EMBED_DIM)
                )
                inputs = tokens, timestep_embedding, compute_rope(*x.shape[:3])
                pass_branches = [
                    replace(branches[index], skipped_layers=skipped, block_cache=block_cache)
                    for index, skipped, block_cache in passes
                ]
                outputs = [
                    kernels.to_host(network(*inputs, batch))
                    for batch in split_batches(pass_branches, strategy, len(branches))
                ]
                return unpatchify_tokens(torch.cat(outputs).float(), x, channels_first=False)

            return predict

        return Denoiser(bind, self.traits.prediction)
