"""The pipelines of SD 1.x, SD 2.x and SDXL."""

import logging
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from sdcli.kernels.reference import Kernels
from sdcli.networks.clip.config import ClipConfig
from sdcli.networks.clip.model import ClipTextModel
from sdcli.networks.controlnet.config import ControlNetConfig
from sdcli.networks.controlnet.model import ControlNet
from sdcli.networks.ip_adapter.config import IpAdapterConfig
from sdcli.networks.ip_adapter.model import IpAdapter
from sdcli.networks.unet.config import UNetConfig
from sdcli.networks.unet.model import Context, UNet
from sdcli.nn.layers import get_sinusoidal_embedding
from sdcli.options.prompt import Prompt
from sdcli.pipelines.base import (
    Condition,
    Conditioning,
    Denoiser,
    ImageConditioning,
    PartLoader,
    Pipeline,
    TextEncoder,
    apply_token_weights,
    check_finite,
    copy_to_host,
)
from sdcli.pipelines.batching import split_batches
from sdcli.planning.memory_strategies import MemoryStrategy
from sdcli.runtime.tensor_reading import read_tensor
from sdcli.sampling.guidance import ForwardPass
from sdcli.sampling.loop import PredictFunction
from sdcli.specs.generation_config import GenerationSettings, Inputs
from sdcli.specs.model_part import RoleName
from sdcli.tokenization.clip import END_TOKEN_ID
from sdcli.tokenization.clip_chunks import build_clip_chunks, zero_pad_after_end_token

log = logging.getLogger(__name__)


PromptEncoder = Callable[[Prompt, int], Condition]  # takes a prompt and its clip skip


def _read_embedding_vectors(prompt: Prompt, role: RoleName) -> Tensor | None:
    """Return the textual inversion vectors of `prompt` for the text encoder `role`, or None if it has none."""
    vectors = [read_tensor(dict(embedding.vectors)[role]).float() for embedding in prompt.embeddings]
    return torch.cat(vectors) if vectors else None


def _build_context(conditions: Sequence[Condition], kernels: Kernels) -> Context:
    texts = [condition.text[None] for condition in conditions]
    text_batches = [torch.cat(texts)] if len({text.shape for text in texts}) == 1 else texts
    vectors = [condition.vector for condition in conditions if condition.vector is not None]
    return Context(
        list(map(kernels.cast_to_device, text_batches)),
        kernels.cast_to_device(torch.stack(vectors)) if vectors else None,
    )


def _build_concat_conditioning(conditions: Sequence[Condition], kernels: Kernels) -> Tensor | None:
    """Return the extra input channels of `conditions` on the device, with a batch size of 1 if all share them."""
    tensors = [condition.concat_conditioning for condition in conditions if condition.concat_conditioning is not None]
    if not tensors:
        return None
    is_shared = all(tensor is tensors[0] for tensor in tensors)
    return kernels.cast_to_device(tensors[0] if is_shared else torch.cat(tensors))


def _probe_prediction(
    bind_inputs: Callable[[Sequence[Condition], ImageConditioning, Inputs], PredictFunction], config: UNetConfig
) -> str:
    """Return `eps` or `v`, by sd-cli's test: at the last timestep, only an eps network returns its input."""
    x, text = torch.full((1, 8, 8, config.out_channels), 0.5), torch.full((2, config.cross_attention_dim), 0.5)
    extra_channels = torch.zeros(1, 8, 8, config.in_channels - config.out_channels)
    predict = bind_inputs([Condition(text, concat_conditioning=extra_channels)], ImageConditioning(), Inputs())
    output = check_finite(predict(x, 999.0, [ForwardPass(0)]), "diffusion", " before step 1")
    prediction = "v" if output.mean() - 0.5 < -1 else "eps"
    log.info("the denoiser behaves as a %s-prediction model; --prediction overrides this", prediction)
    return prediction


class Sd1Pipeline(Pipeline):
    pad_token_id = END_TOKEN_ID

    def count_clip_layers(self, role: RoleName, clip_skip: int) -> int:
        """Return the number of layers of the encoder `role` that run for `clip_skip`."""
        config = self.parts[role].get_config(ClipConfig)
        return config.num_layers + self.traits.text.omitted_clip_layers + 1 - clip_skip

    def load_clip_l(self, load_part: PartLoader, min_clip_skip: int) -> ClipTextModel:
        part = self.parts[RoleName.CLIP_L]
        return ClipTextModel(
            load_part(part), part.get_config(ClipConfig), self.count_clip_layers(RoleName.CLIP_L, min_clip_skip)
        )

    def load_prompt_encoder(self, load_part: PartLoader, min_clip_skip: int) -> PromptEncoder:
        clip = self.load_clip_l(load_part, min_clip_skip)

        def encode_prompt(prompt: Prompt, clip_skip: int) -> Condition:
            chunks, weights = build_clip_chunks(prompt, self.pad_token_id)
            depth = self.count_clip_layers(RoleName.CLIP_L, clip_skip)
            states = clip(torch.tensor(chunks), depth, _read_embedding_vectors(prompt, RoleName.CLIP_L))
            return Condition(apply_token_weights(clip.kernels, clip.final_norm(states), weights))

        return encode_prompt

    def finalize_condition(self, condition: Condition, settings: GenerationSettings, is_negative: bool) -> Condition:
        """Return the cached `condition` of a prompt, with the inputs that depend on `settings` added."""
        return condition

    def load_text_encoder(self, load_part: PartLoader, jobs: Sequence[GenerationSettings]) -> TextEncoder:
        encode_prompt = cache(self.load_prompt_encoder(load_part, min(settings.clip_skip or 1 for settings in jobs)))
        return lambda settings: [
            self.finalize_condition(encode_prompt(prompt, settings.clip_skip or 1), settings, is_negative=index > 0)
            for index, prompt in enumerate(settings.branch_prompts)
        ]

    def load_denoiser(self, load_part: PartLoader, strategy: MemoryStrategy) -> Denoiser:
        part = self.parts[RoleName.DIFFUSION_MODEL]
        scope, config = load_part(part), part.get_config(UNetConfig)
        unet, kernels = UNet(scope, config), scope.kernels

        control_net: ControlNet | None = None
        control_kernels = kernels
        if control_part := self.parts.get(RoleName.CONTROL_NET):
            control_scope = load_part(control_part)
            control_net = ControlNet(control_scope, control_part.get_config(ControlNetConfig))
            control_kernels = control_scope.kernels
        ip_adapter: IpAdapter | None = None
        if adapter_part := self.parts.get(RoleName.IP_ADAPTER):
            ip_adapter = IpAdapter(load_part(adapter_part), adapter_part.get_config(IpAdapterConfig), config)

        def bind_batch(
            conditions: Sequence[Condition], image_embeds: Tensor | None, hint: Tensor | None, inputs: Inputs
        ) -> Callable[[Tensor, Tensor], Tensor]:
            context = _build_context(conditions, kernels)
            if ip_adapter and image_embeds is not None:
                context.ip_adapter_kv = ip_adapter(kernels.cast_to_device(image_embeds))
                context.ip_adapter_scale = inputs.ip_adapter_strength
            extra_channels = _build_concat_conditioning(conditions, kernels)
            control_context = _build_context(conditions, control_kernels) if control_net else context

            def run_batch(x: Tensor, time: Tensor) -> Tensor:
                residuals = []
                if control_net and hint is not None:
                    control_inputs = control_kernels.cast_to_device(x), control_kernels.cast_to_device(time)
                    residuals = list(
                        map(
                            kernels.cast_to_device,
                            control_net(*control_inputs, control_context, hint, inputs.control_strength),
                        )
                    )
                if extra_channels is not None:
                    x = torch.cat([x.expand(len(extra_channels), -1, -1, -1), extra_channels], -1)
                return unet(x, time, context, residuals)

            return run_batch

        def bind_inputs(conditions: Sequence[Condition], images: ImageConditioning, inputs: Inputs) -> PredictFunction:
            control_image, image_embeds = images
            hint = None
            if control_net and control_image is not None:
                hint = control_net.embed_hint(control_kernels.cast_to_device((control_image + 1) / 2))
            if image_embeds is not None:  # only the prompt's branch receives the IP-Adapter image
                image_embeds = torch.cat([image_embeds[:1], *[image_embeds[1:]] * (len(conditions) - 1)])
            batch_runners = []
            for indices in split_batches(range(len(conditions)), strategy, len(conditions)):
                batch_embeds = None if image_embeds is None else image_embeds[list(indices)]
                batch_runners.append(bind_batch([conditions[index] for index in indices], batch_embeds, hint, inputs))

            def run_branches(x: Tensor, time: Tensor) -> Tensor:
                return torch.cat([run_batch(x, time) for run_batch in batch_runners])

            call_unet = kernels.capture_graph(run_branches) if control_kernels is kernels else run_branches

            def predict(x: Tensor, timestep: float, passes: Sequence[ForwardPass]) -> Tensor:
                outputs = call_unet(
                    kernels.cast_to_device(x), kernels.cast_to_device(unet.encode_timestep(torch.full((1,), timestep)))
                )
                return kernels.to_host(outputs).float()[[guidance_pass.branch_index for guidance_pass in passes]]

            return predict

        def bind_conditioning(conditioning: Conditioning) -> PredictFunction:
            return bind_inputs(conditioning.branches, conditioning.image_conditioning, conditioning.settings.inputs)

        return Denoiser(bind_conditioning, self.traits.prediction or _probe_prediction(bind_inputs, config))


class Sd2Pipeline(Sd1Pipeline):
    pad_token_id = 0


class SdxlPipeline(Sd1Pipeline):
    def get_time_ids(self, height: int, width: int, is_negative: bool) -> list[float]:
        """Return the micro-conditioning: the original size, the crop's top left corner and the target size."""
        return [height, width, 0, 0, height, width]

    def load_prompt_encoder(self, load_part: PartLoader, min_clip_skip: int) -> PromptEncoder:
        clip_l = self.load_clip_l(load_part, min_clip_skip) if RoleName.CLIP_L in self.parts else None
        part = self.parts[RoleName.CLIP_G]
        config = part.get_config(ClipConfig)
        clip_g = ClipTextModel(load_part(part), config, config.num_layers, with_projection=True)

        def encode_prompt(prompt: Prompt, clip_skip: int) -> Condition:
            chunks, weights = build_clip_chunks(prompt)
            depth = self.count_clip_layers(RoleName.CLIP_G, clip_skip)
            token_ids = torch.tensor([zero_pad_after_end_token(chunk) for chunk in chunks])
            states = clip_g(token_ids, depth, _read_embedding_vectors(prompt, RoleName.CLIP_G))
            pooled = copy_to_host(
                clip_g.kernels, clip_g.compute_pooled_output(states[0], depth, chunks[0].index(END_TOKEN_ID))
            )
            if clip_l:
                depth = self.count_clip_layers(RoleName.CLIP_L, clip_skip)
                clip_l_states = clip_l(torch.tensor(chunks), depth, _read_embedding_vectors(prompt, RoleName.CLIP_L))
                states = torch.cat([clip_l_states, states], dim=-1)
            return Condition(apply_token_weights(clip_g.kernels, states, weights), pooled)

        return encode_prompt

    def finalize_condition(self, condition: Condition, settings: GenerationSettings, is_negative: bool) -> Condition:
        text, pooled = condition.text, condition.vector
        assert pooled is not None
        time_ids = torch.tensor(self.get_time_ids(settings.height, settings.width, is_negative))
        time_ids_dim = self.parts[RoleName.DIFFUSION_MODEL].get_config(UNetConfig).vector_dim - len(pooled)
        vector = torch.cat([pooled, get_sinusoidal_embedding(time_ids, time_ids_dim // len(time_ids)).flatten()])
        # SDXL was trained with zeros as the unconditional text input.
        if is_negative and not settings.negative_prompt.text.strip() and self.traits.text.zeroes_empty_negative:
            text = torch.zeros_like(text)
        return Condition(text, vector)


class SdxlRefinerPipeline(SdxlPipeline):
    def get_time_ids(self, height: int, width: int, is_negative: bool) -> list[float]:
        """An aesthetic score replaces the target size."""
        return [height, width, 0, 0, 2.5 if is_negative else 6.0]
