"""Configuration of ControlNet (Zhang et al., 2023, arXiv:2302.05543).

A ControlNet is a copy of a denoiser's first blocks. It also takes a hint (the control image), and its outputs are added
to the denoiser's hidden states as residuals.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_rename_rules
from sdcli.checkpoints.tensors import Settings, Shape
from sdcli.errors import ModelLoadError
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.networks.unet.config import UNetConfig
from sdcli.specs.network_config import (
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    iter_affine_shapes,
    list_layer_indices,
    require_settings,
)
from sdcli.specs.variants import reject_variants

HINT_STRIDES = (1, 1, 2, 1, 2, 1, 2, 1)  # of the convolutions that reduce the hint to the latent's size
HINT_LAYERS = tuple(f"input_hint_block.{2 * index}" for index in range(len(HINT_STRIDES)))
SUPPORTED_SETTINGS = {"global_pool_conditions": (False,), "controlnet_conditioning_channel_order": ("rgb",)}
UNSUPPORTED_VARIANTS = {
    "a Union ControlNet": r"task_embedding|control_add_embedding\.",
    "a Control-LoRA": r"lora_controlnet$",
    "a difference from a base model": r"difference$",
    "a T2I-Adapter": r"(adapter\.)?body\.\d+\.",
    "a ControlNet-LLLite": r"lllite_",
}


def _list_diffusers_hint_rules(prefix: str) -> Iterator[Rule]:
    diffusers_names = ("conv_in", *(f"blocks.{index}" for index in range(len(HINT_LAYERS) - 2)), "conv_out")
    return make_rename_rules(
        {f"{prefix}.{old}": new for old, new in zip(diffusers_names, HINT_LAYERS, strict=True)}, "^"
    )


def _read_hint_channels(shapes: Shapes) -> Shape:
    """Return the output channel count of each convolution of the hint encoder."""
    if (channels := shapes[f"{HINT_LAYERS[0]}.weight"][1]) != 3:
        raise ModelLoadError(f"the control image input has {channels} channels; only 3 (RGB) are supported")
    return tuple(shapes[f"{name}.weight"][0] for name in HINT_LAYERS)


def _list_hint_tensors(hint_channels: Shape) -> ShapeEntries:
    for name, (in_channels, out_channels) in zip(HINT_LAYERS, pairwise((3, *hint_channels)), strict=False):
        yield from iter_affine_shapes(name, out_channels, in_channels, 3, 3)


def _estimate_hint_activations(hint_channels: Shape, workload: Workload) -> int:
    """Return the activation count at full resolution: the image, and one convolution's input and output."""
    return 64 * workload.latent_height * workload.latent_width * (3 + sum(hint_channels[:2]))


def _list_residual_shapes(config: UNetConfig) -> list[tuple[int, int]]:
    """Return (channels, stride) after the input convolution, each down block and the mid block of `config`."""
    residual_shapes = [(config.model_channels, 1)]
    for block in (*config.down_blocks, config.mid_block):
        residual_shapes.append((block[-1].channels, residual_shapes[-1][1] * (2 if block[-1].kind == "down" else 1)))
    return residual_shapes


@dataclass(frozen=True)
class ControlNetConfig(UNetConfig):
    """A ControlNet for SD 1.x, SD 2.x or SDXL, under the original tensor names."""

    title = "ControlNet"
    signature_patterns = (r"(zero_convs\.0\.0|controlnet_down_blocks\.0)\.weight",)
    has_decoder = False
    num_modes, takes_latent = 0, False

    hint_channels: Shape = ()

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        controlnet_rules = (
            *_list_diffusers_hint_rules("controlnet_cond_embedding"),
            Rule(r"^controlnet_down_blocks\.(\d+)\.", r"zero_convs.\1.0."),
            Rule(r"^controlnet_mid_block\.", "middle_block_out.0."),
        )
        return KeyMap((*controlnet_rules, *super().get_key_map(names).rules))

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        reject_variants(shapes, UNSUPPORTED_VARIANTS, "a standard ControlNet")
        require_settings(settings, SUPPORTED_SETTINGS)
        return replace(super().infer_config(shapes, settings), hint_channels=_read_hint_channels(shapes))

    @property
    def output_layer_names(self) -> list[str]:
        """The names of the zero convolutions that output the residuals."""
        return [*(f"zero_convs.{index}.0" for index in range(len(self.down_blocks) + 1)), "middle_block_out.0"]

    def is_compatible_with(self, denoiser: NetworkConfig) -> bool:
        return (
            isinstance(denoiser, UNetConfig)
            and (_list_residual_shapes(self), self.in_channels)
            == (_list_residual_shapes(denoiser), denoiser.out_channels)
            and self.cross_attention_dim in (0, denoiser.cross_attention_dim)  # 0: small variants have no attention
            and self.vector_dim in (0, denoiser.vector_dim)
        )

    def iter_tensor_shapes(self) -> ShapeEntries:
        yield from _list_hint_tensors((*self.hint_channels[:-1], self.model_channels))
        yield from super().iter_tensor_shapes()
        for name, (channels, _) in zip(self.output_layer_names, _list_residual_shapes(self), strict=True):
            yield from iter_affine_shapes(name, channels, channels)

    def estimate_retained_count(self, workload: Workload) -> int:
        count_per_pixel = self.model_channels + workload.batch_size * sum(
            channels / stride**2 for channels, stride in _list_residual_shapes(self)
        )
        count_per_token = sum(2 * layer.channels * layer.num_layers for layer, *_ in self.iter_layers())
        return (
            int(count_per_pixel * workload.latent_height * workload.latent_width)
            + sum(workload.prompt_tokens) * count_per_token
        )

    def estimate_activation_count(self, workload: Workload) -> int:
        hint_count = self.model_channels * workload.latent_height * workload.latent_width
        return max(
            super().estimate_activation_count(workload) + hint_count,
            _estimate_hint_activations(self.hint_channels, workload),
        )


@dataclass(frozen=True)
class FluxControlNetConfig(MMDiTConfig):
    """A ControlNet for FLUX.1. InstantX and Shakker models take the hint as a latent; XLabs models take pixels."""

    title = "ControlNet"
    signature_patterns = (
        r"controlnet_blocks\.0\.weight",
        r"(controlnet_x_embedder|pos_embed_input)\.weight",
        MMDiTConfig.signature_patterns[0],
    )
    lookup_table_pattern = r"controlnet_mode_embedder\."

    hint_channels: Shape = ()  # empty if the hint is a latent
    num_modes: int = 0  # the number of control modes of a Union model

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        controlnet_rules = (
            *_list_diffusers_hint_rules("input_hint_block"),
            Rule(r"^controlnet_x_embedder\.", "pos_embed_input."),
        )
        return KeyMap((*controlnet_rules, *super().get_key_map(names).rules))

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        other_variants = {
            "a ControlNet for SD3": r"pos_embed_input\.proj\.",
            "a ControlNet for Qwen-Image": r"txt_norm\.",
        }
        reject_variants(shapes, other_variants, "one for SD 1.x, SD 2.x, SDXL or FLUX.1")
        if shapes["pos_embed_input.weight"] != shapes["img_in.weight"]:
            raise ModelLoadError("ControlNets that take a mask as well as a control image are not supported")
        empty_final_layer = {"final_layer.linear.weight": (0, shapes["img_in.weight"][0])}
        return replace(
            super().infer_config({**shapes, **empty_final_layer}, settings),
            hint_channels=_read_hint_channels(shapes) if list_layer_indices(shapes, "input_hint_block") else (),
            num_modes=shapes.get("controlnet_mode_embedder.weight", (0,))[0],
        )

    @property
    def takes_latent(self) -> bool:
        return not self.hint_channels

    @property
    def output_layer_names(self) -> list[str]:
        """The names of the linear layers that output the residuals, one per block."""
        double_block_names = (f"controlnet_blocks.{index}" for index in range(self.num_double_blocks))
        return [*double_block_names, *(f"controlnet_single_blocks.{index}" for index in range(self.num_single_blocks))]

    def is_compatible_with(self, denoiser: NetworkConfig) -> bool:
        def get_dimensions(config: MMDiTConfig) -> tuple[object, ...]:
            return config.hidden_size, config.text_dim, config.vector_dim, config.rope_axes_dims

        return (
            isinstance(denoiser, MMDiTConfig)
            and get_dimensions(self) == get_dimensions(denoiser)
            and self.in_dim == denoiser.out_dim
        )

    def map_residual_sources(self, num_double_blocks: int, num_single_blocks: int) -> dict[int, int]:
        """Map each block index of a denoiser with these block counts to the ControlNet block that supplies its
        residual.
        """

        def assign_sources(num_targets: int, num_sources: int) -> Iterator[tuple[int, int]]:
            for index in range(num_targets if num_sources else 0):
                yield index, index % num_sources if self.hint_channels else index // -(-num_targets // num_sources)

        single_sources = {
            num_double_blocks + index: self.num_double_blocks + source_index
            for index, source_index in assign_sources(num_single_blocks, self.num_single_blocks)
        }
        return dict(assign_sources(num_double_blocks, self.num_double_blocks)) | single_sources

    def iter_tensor_shapes(self) -> ShapeEntries:
        yield from _list_hint_tensors(self.hint_channels)
        yield from iter_affine_shapes("pos_embed_input", self.hidden_size, self.in_dim)
        if self.num_modes:
            yield "controlnet_mode_embedder.weight", (self.num_modes, self.hidden_size)
        yield from (entry for entry in super().iter_tensor_shapes() if not entry[0].startswith("final_layer."))
        for name in self.output_layer_names:
            yield from iter_affine_shapes(name, self.hidden_size, self.hidden_size)

    def estimate_retained_count(self, workload: Workload) -> int:
        return (
            (1 + workload.batch_size * len(self.output_layer_names))
            * self.hidden_size
            * workload.latent_height
            * workload.latent_width
            // 4
        )

    def estimate_activation_count(self, workload: Workload) -> int:
        block_activations = super().estimate_activation_count(
            replace(workload, reference_latent_pixels=0)
        ) + self.estimate_retained_count(workload)
        return max(block_activations, _estimate_hint_activations(self.hint_channels, workload))


ControlConfig = ControlNetConfig | FluxControlNetConfig
