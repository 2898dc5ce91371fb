"""The SenseNova U1.5 pipeline. A condition's text is the KV cache of its prompt, and the latent is RGB pixels."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from sdcli.families.sensenova.config import ImageGeneratorConfig, UnderstandingConfig
from sdcli.families.sensenova.model import ImageGenerator, UnderstandingModel
from sdcli.families.sensenova.prompt_template import tokenize_branches
from sdcli.options.noise import NUM_TRAIN_TIMESTEPS
from sdcli.pipelines.base import Condition, Conditioning, Denoiser, PartLoader, Pipeline, TextEncoder, check_finite
from sdcli.pipelines.batching import make_default_passes, wrap_with_cuda_graph
from sdcli.planning.memory_strategies import MemoryStrategy
from sdcli.sampling.guidance import ForwardPass
from sdcli.sampling.loop import PredictFunction
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.model_part import RoleName

MIN_SIGMA = 0.02  # the smallest divisor when converting to a velocity, as in the upstream sampler


class SenseNovaPipeline(Pipeline):
    def load_text_encoder(self, load_part: PartLoader, jobs: Sequence[GenerationSettings]) -> TextEncoder:
        part = self.parts[RoleName.LLM]
        network = UnderstandingModel(load_part(part), part.get_config(UnderstandingConfig))

        @cache
        def encode_prompts(prompts: tuple[tuple[int, ...], ...]) -> list[Condition]:
            kv_caches = network.kernels.to_host(network(prompts))
            check_finite(kv_caches.sum((1, 2)), "te")  # checking every value would double the memory
            return [Condition(kv_cache) for kv_cache in kv_caches.flatten(1).split(list(map(len, prompts)))]

        return lambda settings: encode_prompts(tokenize_branches(settings))

    def load_denoiser(self, load_part: PartLoader, strategy: MemoryStrategy) -> Denoiser:
        part = self.parts[RoleName.DIFFUSION_MODEL]
        network = ImageGenerator(load_part(part), part.get_config(ImageGeneratorConfig))
        kernels = network.kernels

        def bind_conditioning(conditioning: Conditioning) -> PredictFunction:
            height, width = conditioning.settings.height, conditioning.settings.width
            branches = [network.build_prefix(condition.text, height, width) for condition in conditioning.branches]
            patch_rope = network.compute_patch_rope(height, width)

            def run_passes(passes: Sequence[ForwardPass], x: Tensor, noise_level: Tensor) -> Tensor:
                if list(passes) == make_default_passes(len(branches)) and not strategy.sequential_branches:
                    return network(x, noise_level, patch_rope, branches, ())
                # A batch cannot skip layers for only some of its branches.
                outputs = [
                    network(x, noise_level, patch_rope, [branches[branch_index]], skipped_layers, block_cache)
                    for branch_index, skipped_layers, block_cache in passes
                ]
                return torch.cat(outputs)

            call_denoiser = wrap_with_cuda_graph(run_passes, kernels, len(branches))

            def predict(x: Tensor, timestep: float, passes: Sequence[ForwardPass]) -> Tensor:
                sigma = timestep / NUM_TRAIN_TIMESTEPS
                denoised = call_denoiser(
                    passes,
                    kernels.cast_to_device(x[0]),
                    kernels.cast_to_device(network.encode_noise_level(sigma, height * width)),
                )
                return (x - kernels.to_host(denoised)).div_(max(sigma, MIN_SIGMA))

            return predict

        return Denoiser(bind_conditioning, self.traits.prediction)
