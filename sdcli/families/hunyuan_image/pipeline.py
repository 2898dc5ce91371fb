"""The HunyuanImage-3 pipeline. The denoiser encodes the prompt, so the `te` stage only encodes reference images."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sdcli.families.hunyuan_image.config import MoeConfig
from sdcli.families.hunyuan_image.model import HunyuanImageModel, PendingTokens, Segment
from sdcli.families.hunyuan_image.prompt_template import END_OF_IMAGE_TOKEN, SEPARATOR_TOKEN, TokenIds
from sdcli.families.hunyuan_image.spec import HunyuanImageTraits
from sdcli.families.hunyuan_image.vae_config import HunyuanVaeConfig
from sdcli.families.hunyuan_image.vae_model import build_decoder, build_encoder
from sdcli.families.reference_sizes import find_nearest_aspect_ratio
from sdcli.media.header import Size
from sdcli.networks.siglip.config import SiglipConfig
from sdcli.networks.siglip.model import SiglipVisionModel
from sdcli.nn.block_cache import run_cached_blocks
from sdcli.nn.scope import Scope
from sdcli.options.prompt import Prompt
from sdcli.pipelines.base import (
    Condition,
    Conditioning,
    Denoiser,
    PartLoader,
    Pipeline,
    TextEncoder,
    check_finite,
    copy_to_host,
)
from sdcli.pipelines.batching import split_batches
from sdcli.planning.memory_strategies import MemoryStrategy
from sdcli.sampling.guidance import ForwardPass
from sdcli.sampling.loop import PredictFunction, build_sigma_schedule
from sdcli.sampling.parameterizations import build_parameterization
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import GenerationSettings, Reference
from sdcli.specs.model_part import RoleName
from sdcli.specs.network_config import Bands
from sdcli.tokenization.subword import make_unweighted_tokens

log = logging.getLogger(__name__)


class TextResponse(NamedTuple):
    """What the model generates before the image."""

    tokens_by_stage: dict[str, TokenIds]
    size: Size


class Conversation:
    """One job's token sequences on the device, up to the generated image's tokens."""

    def __init__(
        self, network: HunyuanImageModel, pipeline: "HunyuanImagePipeline", conditioning: Conditioning
    ) -> None:
        self.network, self.vision_config = network, pipeline.vision_config
        self.traits, self.settings = pipeline.traits, conditioning.settings
        self.template = self.traits.chat_template
        self.pending_groups: list[list[PendingTokens]] = [[]]  # processed in the next pass over the weights
        self.system_segment = self._enqueue_tokens(Segment(None), network.embed_tokens(self.template.system_prefix))
        self.reference_segment = self._enqueue_references(self.system_segment, conditioning.branches[0])
        self.prompt_ids = self._tokenize_prompt(self.settings.prompt)

    def _enqueue_tokens(self, segment: Segment, *embeddings: Tensor) -> Segment:
        self.pending_groups[-1].append(segment.append_tokens(*embeddings))
        return segment

    def _run_network(self, group: Sequence[PendingTokens]) -> Tensor:
        """Process the pending groups and then `group`, and return the hidden states of `group`."""
        pending_groups, self.pending_groups = self.pending_groups, []
        return self.network(*pending_groups, group)

    def _tokenize_prompt(self, prompt: Prompt) -> TokenIds:
        token_ids = self.template.encode_text(prompt.literal_text)
        return tuple(make_unweighted_tokens(list(token_ids)).truncate_tokens(self.traits.max_prompt_tokens).ids)

    def _get_ratio_ids(self, size: Size) -> TokenIds:
        size_buckets = self.traits.capabilities.size_buckets
        return self.template.get_ratio_ids(size_buckets.index(find_nearest_aspect_ratio(size_buckets, size)))

    def _enqueue_references(self, segment: Segment, condition: Condition) -> Segment:
        """Append the reference images to `segment`, and return the last new segment.

        The latent tokens and the vision tokens of one image attend to each other bidirectionally.
        """
        network, template, vision_config = self.network, self.template, self.vision_config
        vision_outputs = condition.text.split(vision_config.num_tokens)
        references = self.settings.inputs.references
        for reference, latent, vision_output in zip(references, condition.references, vision_outputs, strict=False):
            header_ids = template.image_prefix + self._get_ratio_ids((latent.shape[2], latent.shape[1]))
            segment = self._enqueue_tokens(
                Segment(segment), network.embed_tokens(header_ids), network.time_embedders[0](0)
            )
            columns, rows = vision_config.compute_patch_grid(reference.vision_sizes[-1])
            vision_tokens, padding = network.kernels.cast_to_device(vision_output).tensor_split([columns * rows])
            segment = self._enqueue_tokens(
                Segment(segment, causal=False),
                network.embed_latent(latent, 0),
                network.embed_tokens(template.get_special_ids(SEPARATOR_TOKEN)),
                vision_tokens.view(rows, columns, -1),
                padding,
            )
            segment = self._enqueue_tokens(
                Segment(segment), network.embed_tokens(template.get_special_ids(END_OF_IMAGE_TOKEN))
            )
        return segment

    def _compute_next_logits(self, segment: Segment, new_ids: TokenIds) -> Tensor:
        state = self._run_network([segment.append_tokens(self.network.embed_tokens(new_ids))])[-1]
        return check_finite(self.network.compute_logits(state), "diffusion")

    def generate_response(self) -> TextResponse:
        """Decode each text stage greedily between its forced tags, and then the size if the model selects it."""
        template, max_tokens, segment = self.template, self.traits.max_stage_tokens, Segment(self.reference_segment)
        new_ids, tokens_by_stage = self.prompt_ids + template.assistant_prefix, {}
        for stage in self.traits.text_stages:
            start_id, stop_id = template.get_stage_tags(stage)
            generated_ids: list[int] = []
            new_ids += (start_id,)
            log.info("%s: writing up to %d tokens", stage, max_tokens)
            while len(generated_ids) < max_tokens:
                token_id = int(self._compute_next_logits(segment, new_ids).argmax())
                new_ids = ()
                if token_id == stop_id:
                    break
                generated_ids.append(token_id)
                new_ids = (token_id,)
            else:
                log.warning("the %s stage is truncated at %d tokens; see hunyuan_stage_tokens", stage, max_tokens)
            new_ids += (stop_id,)
            tokens_by_stage[stage] = tuple(generated_ids)
            text = template.tokenizer.decode(generated_ids, skip_special_tokens=False)
            log.info("%s: %s", stage, " ".join(text.split()))
        if not self.settings.inputs.is_size_deferred:
            return TextResponse(tokens_by_stage, (self.settings.width, self.settings.height))
        logits = self._compute_next_logits(segment, new_ids + template.answer_prefix)
        size = max(self.traits.capabilities.size_buckets, key=lambda size: float(logits[self._get_ratio_ids(size)]))
        log.info("ratio: %dx%d", *size)
        return TextResponse(tokens_by_stage, size)

    def _enqueue_branches(self, response: TextResponse) -> list[Segment]:
        """Return the segment of each guidance branch. As upstream, an empty negative prompt is the masked prompt."""
        template, settings, segments = self.template, self.settings, []
        # A new group, so that the shared prefix is rounded identically whether or not a text stage has processed it.
        self.pending_groups.append([])
        negative_ids = self._tokenize_prompt(settings.negative_prompt) or template.mask_tokens(self.prompt_ids)
        for kind in settings.sampling.branches:
            token_ids = (self.prompt_ids if kind == "prompt" else negative_ids) + template.assistant_prefix
            for stage, stage_ids in response.tokens_by_stage.items():
                start_id, stop_id = template.get_stage_tags(stage)
                token_ids += (start_id, *(stage_ids if kind == "prompt" else template.mask_tokens(stage_ids)), stop_id)
            token_ids += template.answer_prefix + self._get_ratio_ids(response.size)
            parent = self.system_segment if kind == "imageless" else self.reference_segment
            segments.append(self._enqueue_tokens(Segment(parent), self.network.embed_tokens(token_ids)))
        return segments

    def make_predictor(self, response: TextResponse, strategy: MemoryStrategy) -> PredictFunction:
        network, sampling, branches = self.network, self.settings.sampling, self._enqueue_branches(response)
        space, stride = build_parameterization("flow", sampling), self.traits.latent.stride
        sigmas = build_sigma_schedule(space, sampling, math.prod(response.size) // (2 * stride) ** 2)
        # Upstream passes the guidance in bf16, so the model was trained with 2496 for a guidance of 2.5.
        guidance = [] if sampling.guidance is None else [float(torch.tensor(1000 * sampling.guidance).bfloat16())]

        def predict(x: Tensor, timestep: float, passes: Sequence[ForwardPass]) -> Tensor:
            next_timestep = max(
                (other for other in map(space.sigma_to_timestep, sigmas) if other < timestep), default=0
            )
            scalar_inputs = timestep, *guidance, next_timestep
            time_tokens = [embed(value) for embed, value in zip(network.time_embedders, scalar_inputs, strict=False)]
            image_tokens, outputs = network.embed_latent(x, timestep), []

            def run_layers(batch: Sequence[ForwardPass], pass_indices: Sequence[int]) -> list[Tensor]:
                group = []
                for index in pass_indices:
                    time_segment = Segment(branches[batch[index].branch_index])
                    group.append(time_segment.append_tokens(*time_tokens))
                    group.append(Segment(time_segment, causal=False, is_last=True).append_tokens(image_tokens))
                states = self._run_network(group).unflatten(0, (len(pass_indices), -1))[:, len(time_tokens) :]
                return list(states.unflatten(1, image_tokens.shape[:2]))

            for batch in split_batches(passes, strategy, len(branches)):
                block_caches = [guidance_pass.block_cache for guidance_pass in batch]
                states = torch.stack(
                    run_cached_blocks(
                        network,
                        block_caches,
                        lambda _: image_tokens,
                        lambda _: network.time_in(timestep),
                        partial(run_layers, batch),
                    )
                )
                outputs.append(network.kernels.to_host(network.predict_velocity(states, timestep)).float())
                del states
            return torch.cat(outputs)

        return predict


class SizePredictingDenoiser(Denoiser):
    """A denoiser whose output size is part of the text response that binding a conditioning generates."""

    def __init__(
        self, bind: Callable[[Conditioning], PredictFunction], responses: Mapping[Conditioning, TextResponse]
    ) -> None:
        super().__init__(bind, "flow")
        self.responses = responses

    def get_output_size(self, conditioning: Conditioning) -> Size:
        self.get_predictor(conditioning)
        return self.responses[conditioning].size


class HunyuanImagePipeline(Pipeline):
    traits: HunyuanImageTraits

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.vision_config = self.parts[RoleName.LLM_VISION].get_config(SiglipConfig)
        # Kept across reloads, so that a retry with another placement does not generate the text again.
        self.responses: WeakKeyDictionary[Conditioning, TextResponse] = WeakKeyDictionary()

    def load_text_encoder(self, load_part: PartLoader, jobs: Sequence[GenerationSettings]) -> TextEncoder:
        config = self.vision_config
        if any(settings.inputs.references for settings in jobs):
            vision = SiglipVisionModel(load_part(self.parts[RoleName.LLM_VISION]), config)

        @cache
        def encode_reference(reference: Reference) -> Tensor:
            image = reference.image.open()
            columns, rows = config.compute_patch_grid(reference.vision_sizes[-1])
            for size in (*reference.vision_sizes, (columns * config.patch_size, rows * config.patch_size)):
                image = image.resize(size, Image.Resampling.BILINEAR)
            return copy_to_host(vision.kernels, vision(torch.from_numpy(np.array(image)) / 127.5 - 1))

        def encode_branches(settings: GenerationSettings) -> list[Condition]:
            spans = (span for prompt in settings.branch_prompts for section in prompt.sections for span in section)
            if any(span.weight != 1 for span in spans):
                log.warning("HunyuanImage-3 reads a prompt literally; brackets give it no weights")
            vision_outputs = map(encode_reference, settings.inputs.references)
            return [Condition(torch.cat([torch.empty(0, config.out_dim), *vision_outputs]))] * len(
                settings.branch_prompts
            )

        return encode_branches

    def load_denoiser(self, load_part: PartLoader, strategy: MemoryStrategy) -> Denoiser:
        part = self.parts[RoleName.DIFFUSION_MODEL]
        network = HunyuanImageModel(
            load_part(part), part.get_config(MoeConfig), with_lm_head=bool(self.traits.model_args.hunyuan_stages)
        )

        def bind_conditioning(conditioning: Conditioning) -> PredictFunction:
            conversation = Conversation(network, self, conditioning)
            if conditioning not in self.responses:
                self.responses[conditioning] = conversation.generate_response()
            return conversation.make_predictor(self.responses[conditioning], strategy)

        return SizePredictingDenoiser(bind_conditioning, self.responses)

    def load_autoencoder(self, scope: Scope, bands: Bands | None, decodes: bool) -> Callable[[Tensor], Tensor]:
        build_network = build_decoder if decodes else build_encoder
        return build_network(scope, self.parts[RoleName.VAE].get_config(HunyuanVaeConfig))
