"""The base pipeline of diffusion transformers: token positions, branch inputs and the denoiser call."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sdcli.networks.controlnet.config import FluxControlNetConfig
from sdcli.networks.controlnet.model import FluxControlNet
from sdcli.networks.mmdit.config import TIME_EMBED_DIM, MMDiTConfig
from sdcli.networks.mmdit.model import BranchInputs, MMDiT
from sdcli.nn.layers import get_sinusoidal_embedding
from sdcli.nn.patches import patchify_latent, unpatchify_tokens
from sdcli.nn.rope import compute_axial_rope
from sdcli.nn.scope import Scope
from sdcli.pipelines.base import Condition, Conditioning, Denoiser, PartLoader, Pipeline
from sdcli.pipelines.batching import split_batches, wrap_with_cuda_graph
from sdcli.planning.memory_strategies import MemoryStrategy
from sdcli.sampling.guidance import ForwardPass
from sdcli.sampling.loop import PredictFunction
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.model_part import RoleName

GridSize = tuple[int, int]  # rows and columns of tokens


class DiffusionTransformer(Protocol):
    """The network that a `TransformerPipeline` runs."""

    def encode_timestep(self, timestep: float, /) -> Tensor:
        """Return the network's time input, on the host."""

    def __call__(self, x: Tensor, time: Tensor, branches: Sequence[BranchInputs], /) -> Tensor:
        """Return the prediction for the image tokens `x` in each of `branches`."""


class ImagePlacement(NamedTuple):
    """The location of an image's tokens in the position space."""

    image_index: int
    size: GridSize
    top: int = 0
    left: int = 0


def iter_reference_placements(sizes: Sequence[GridSize], index_mode: str) -> Iterator[ImagePlacement]:
    """Yield the placement of each reference image. If `index_mode` is `fixed` they are adjacent, as in sd-cli."""
    bottom = right = 0
    for index, (rows, columns) in enumerate(sizes, start=1):
        if index_mode != "fixed":
            yield ImagePlacement(index if index_mode == "increase" else -index, (rows, columns))
            continue
        top, left = (0, right) if rows + bottom > columns + right else (bottom, 0)
        yield ImagePlacement(1, (rows, columns), top, left)
        bottom, right = max(bottom, rows + top), max(right, columns + left)


class TransformerPipeline(Pipeline):
    """A pipeline for a transformer over 2x2 latent patches. By default the network is an MMDiT."""

    # Whether the channel is the slowest-changing index within a patch.
    is_input_channels_first = True
    is_output_channels_first = True

    @abstractmethod
    def compute_positions(
        self, text_length: int, image_size: GridSize, reference_sizes: Sequence[GridSize], index_mode: str
    ) -> Tensor:
        """Return the positions of the text, image and reference tokens, in that order, as [tokens, axes]."""

    def build_transformer(self, scope: Scope) -> DiffusionTransformer:
        return MMDiT(scope, self.parts[RoleName.DIFFUSION_MODEL].get_config(MMDiTConfig))

    def get_rope_settings(self) -> tuple[tuple[int, ...], float]:
        """Return the rotary channels per axis and the base. A network with learned positions has no axes."""
        config = self.parts[RoleName.DIFFUSION_MODEL].get_config(MMDiTConfig)
        return config.rope_axes_dims, config.rope_theta

    def patchify_latent(self, latent: Tensor) -> Tensor:
        return patchify_latent(latent, self.is_input_channels_first)

    def _compute_periods(self, positions: Tensor, text_length: int, image_sizes: Sequence[GridSize]) -> Tensor:
        """Return the period of each of `positions` along the circular axes, and 0 along the others."""
        periods, start = torch.zeros_like(positions), text_length
        for rows, columns in image_sizes:
            periods[start:, 1:3] = torch.tensor([rows, columns]) * torch.tensor(self.circular_padding)
            start += rows * columns
        return periods

    def prepare_branch(self, scope: Scope, condition: Condition, settings: GenerationSettings) -> BranchInputs:
        """Return the inputs of one guidance branch, on the device of `scope`."""
        kernels, token_side = scope.kernels, self.traits.capabilities.size_multiple
        image_size = settings.height // token_side, settings.width // token_side
        reference_sizes = [(latent.shape[1] // 2, latent.shape[2] // 2) for latent in condition.references]
        positions = self.compute_positions(len(condition.text), image_size, reference_sizes, settings.inputs.index_mode)
        rope_dims, rope_theta = self.get_rope_settings()
        periods = None
        if any(self.circular_padding) and rope_dims:
            periods = self._compute_periods(positions, len(condition.text), (image_size, *reference_sizes))
        guidance = settings.sampling.guidance

        def cast_optional(x: Tensor | None) -> Tensor | None:
            return None if x is None else kernels.cast_to_device(x)

        return BranchInputs(
            text=kernels.cast_to_device(condition.text),
            rope_cos_sin=kernels.to_device(compute_axial_rope(positions, rope_dims, rope_theta, periods))
            if rope_dims
            else None,
            position_embedding=None
            if rope_dims
            else kernels.cast_to_device(scope.make_row_lookup("pos_embed")(positions)),
            vector=cast_optional(None if condition.vector is None else condition.vector[None]),
            guidance=cast_optional(
                None if guidance is None else get_sinusoidal_embedding(torch.tensor([guidance * 1000]), TIME_EMBED_DIM)
            ),
            concat_conditioning=cast_optional(
                None if condition.concat_conditioning is None else self.patchify_latent(condition.concat_conditioning)
            ),
            references=cast_optional(
                torch.cat(list(map(self.patchify_latent, condition.references))) if reference_sizes else None
            ),
            has_zero_timestep_references=settings.inputs.clean_references and bool(reference_sizes),
        )

    def load_denoiser(self, load_part: PartLoader, strategy: MemoryStrategy) -> Denoiser:
        part = self.parts[RoleName.DIFFUSION_MODEL]
        scope = load_part(part)
        network, kernels = self.build_transformer(scope), scope.kernels

        control_part = self.parts.get(RoleName.CONTROL_NET)
        if control_part:
            control_scope = load_part(control_part)
            control_config = control_part.get_config(FluxControlNetConfig)
            control_net = FluxControlNet(control_scope, control_config, part.get_config(MMDiTConfig))

        def bind_conditioning(conditioning: Conditioning) -> PredictFunction:
            settings, conditions = conditioning.settings, conditioning.branches
            branches = [self.prepare_branch(scope, condition, settings) for condition in conditions]
            inputs, control_image = settings.inputs, conditioning.image_conditioning.control
            if control_image is not None:
                hint = control_net.embed_hint(control_scope.kernels.cast_to_device(control_image), inputs.control_mode)
                control_branches = [self.prepare_branch(control_scope, condition, settings) for condition in conditions]

            def run_batch(passes: Sequence[ForwardPass], x: Tensor, time: Tensor) -> Tensor:
                batch = [
                    replace(branches[branch_index], skipped_layers=skipped_layers, block_cache=block_cache)
                    for branch_index, skipped_layers, block_cache in passes
                ]
                if control_image is None:
                    return network(x, time, batch)
                assert isinstance(network, MMDiT)
                control_inputs = control_scope.kernels.cast_to_device(x), control_scope.kernels.cast_to_device(time)
                control_batch = [control_branches[guidance_pass.branch_index] for guidance_pass in passes]
                control_outputs = control_net(*control_inputs, control_batch, hint, inputs.control_strength)
                cast_residual = cache(kernels.cast_to_device)  # several blocks share each residual
                residuals = [
                    {block_index: cast_residual(residual) for block_index, residual in output.items()}
                    for output in control_outputs
                ]
                return network(x, time, batch, residuals)

            def run_passes(passes: Sequence[ForwardPass], x: Tensor, time: Tensor) -> Tensor:
                return torch.cat(
                    [run_batch(batch, x, time) for batch in split_batches(passes, strategy, len(branches))]
                )

            is_multi_device = control_part and control_scope.kernels is not kernels
            call_denoiser = run_passes if is_multi_device else wrap_with_cuda_graph(run_passes, kernels, len(branches))

            def predict(x: Tensor, timestep: float, passes: Sequence[ForwardPass]) -> Tensor:
                outputs = call_denoiser(
                    passes,
                    kernels.cast_to_device(self.patchify_latent(x)),
                    kernels.cast_to_device(network.encode_timestep(timestep)),
                )
                return unpatchify_tokens(kernels.to_host(outputs).float(), x, self.is_output_channels_first)

            return predict

        return Denoiser(bind_conditioning, self.traits.prediction)
