"""Configuration of the Stable Diffusion UNet, under its original tensor names.

Covers SD 1.x and 2.x (Rombach et al., 2022, arXiv:2112.10752) and SDXL (Podell et al., 2023, arXiv:2307.01952).
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from sdcli.checkpoints.keymap import KeyMap, Rule, make_fusion_rules
from sdcli.checkpoints.tensors import Settings, Shape
from sdcli.errors import ModelLoadError
from sdcli.specs.network_config import (
    MIN_FUSED_CHANNELS,
    NetworkConfig,
    ShapeEntries,
    Shapes,
    Workload,
    iter_affine_shapes,
    list_layer_indices,
    require_divisor,
    require_settings,
)

SD1_CROSS_ATTENTION_DIM = 768
SUPPORTED_SETTINGS = {
    "act_fn": ("silu",),
    "addition_embed_type": (None, "text_time"),
    "attention_type": ("default",),
    "class_embed_type": (None,),
    "cross_attention_norm": (None,),
    "dual_cross_attention": (False,),
    "encoder_hid_dim_type": (None,),
    "num_class_embeds": (None,),
    "resnet_skip_time_act": (False,),
    "time_cond_proj_dim": (None,),
    "time_embedding_type": ("positional",),
    "center_input_sample": (False,),
    "downsample_padding": (1,),
    "flip_sin_to_cos": (True,),
    "freq_shift": (0,),
    "mid_block_scale_factor": (1,),
    "norm_eps": (1e-5,),
    "resnet_out_scale_factor": (1,),
    "resnet_time_scale_shift": ("default",),
    "time_embedding_act_fn": (None,),
    "timestep_post_act": (None,),
}
DIFFUSERS_LAYER_RULES = (
    Rule(r"^conv_in\.", "input_blocks.0.0."),
    Rule(r"^conv_norm_out\.", "out.0."),
    Rule(r"^conv_out\.", "out.2."),
    Rule(r"^time_embedding\.linear_1\.", "time_embed.0."),
    Rule(r"^time_embedding\.linear_2\.", "time_embed.2."),
    Rule(r"^add_embedding\.linear_1\.", "label_emb.0.0."),
    Rule(r"^add_embedding\.linear_2\.", "label_emb.0.2."),
    Rule(r"(resnets\.\d+)\.norm1\.", r"\1.in_layers.0."),
    Rule(r"\.conv1\.", ".in_layers.2."),
    Rule(r"\.time_emb_proj\.", ".emb_layers.1."),
    Rule(r"(resnets\.\d+)\.norm2\.", r"\1.out_layers.0."),
    Rule(r"\.conv2\.", ".out_layers.3."),
    Rule(r"\.conv_shortcut\.", ".skip_connection."),
    Rule(r"^mid_block\.resnets\.0\.", "middle_block.0."),
    Rule(r"^mid_block\.attentions\.0\.", "middle_block.1."),
    Rule(r"^mid_block\.resnets\.1\.", "middle_block.2."),
)
# Diffusers' conversion script expects no attention in up block 0, so it leaves Tiny-SD's and SDXS's unconverted.
UNCONVERTED_ATTENTION_RULES = (Rule(r"^up_blocks\.0\.attentions\.(\d+)\.", r"output_blocks.\1.1."),)
FUSION_RULES = (
    *make_fusion_rules(r"attn1\.to_{}\.", "qkv", "attn1.to_qkv."),
    *make_fusion_rules(r"attn2\.to_{}\.", "kv", "attn2.to_kv."),
)


def _list_diffusers_block_rules(names: Collection[str]) -> Iterator[Rule]:
    """Yield rules that map diffusers' layers, nested by resolution, to the original's sequential block indices."""
    block_index = 1
    for level in list_layer_indices(names, "down_blocks"):
        source = f"down_blocks.{level}"
        for layer_index in list_layer_indices(names, f"{source}.resnets"):
            yield Rule(rf"^{source}\.resnets\.{layer_index}\.", f"input_blocks.{block_index}.0.")
            yield Rule(rf"^{source}\.attentions\.{layer_index}\.", f"input_blocks.{block_index}.1.")
            block_index += 1
        yield Rule(rf"^{source}\.downsamplers\.0\.conv\.", f"input_blocks.{block_index}.0.op.")
        block_index += 1
    block_index = 0
    for level in list_layer_indices(names, "up_blocks"):
        source = f"up_blocks.{level}"
        for layer_index in list_layer_indices(names, f"{source}.resnets"):
            yield Rule(rf"^{source}\.resnets\.{layer_index}\.", f"output_blocks.{block_index}.0.")
            yield Rule(rf"^{source}\.attentions\.{layer_index}\.", f"output_blocks.{block_index}.1.")
            block_index += 1
        upsampler_index = 2 if list_layer_indices(names, f"{source}.attentions") else 1
        yield Rule(rf"^{source}\.upsamplers\.0\.", f"output_blocks.{block_index - 1}.{upsampler_index}.")


def _list_conversion_repairs(names: Collection[str]) -> Iterator[Rule]:
    """Yield rules for names that a conversion script left partly converted, and that sd-cli accepts."""
    if "conv_in.weight" not in names and any(name.startswith(("time_embedding.", "add_embedding.")) for name in names):
        yield from DIFFUSERS_LAYER_RULES
    if "output_blocks.2.1.conv.weight" in names and "output_blocks.2.1.proj_in.weight" in names:
        yield Rule(r"^output_blocks\.2\.1\.conv\.", "output_blocks.2.2.conv.")
    if any(name.endswith(".to_out.weight") for name in names):
        yield Rule(r"\.to_out\.(?=weight|bias)", ".to_out.0.")


@dataclass(frozen=True)
class LayerConfig:
    name: str
    kind: Literal["residual", "transformer", "down", "up"]
    channels: int
    num_layers: int = 0
    num_heads: int = 0


BlockConfig = tuple[LayerConfig, ...]


@dataclass(frozen=True)
class UNetConfig(NetworkConfig):
    """Blocks are read from the tensor names, so pruned models such as SSD-1B need no special case."""

    title = "UNet"
    signature_patterns = (r"(output_blocks\.0\.0\.in_layers\.2|up_blocks\.0\.resnets\.0\.conv1)\.weight",)
    block_pattern = r".*transformer_blocks\.\d+\.|.*\.(?=(in|emb|out)_layers|skip_connection)"
    weight_group_pattern = r".*\.(ff|attn2)\."
    has_decoder: ClassVar[bool] = True

    in_channels: int
    out_channels: int
    model_channels: int
    cross_attention_dim: int
    vector_dim: int  # of SDXL's pooled text and size embeddings; 0 if absent
    norm_num_groups: int
    down_blocks: tuple[BlockConfig, ...]
    mid_block: BlockConfig
    up_blocks: tuple[BlockConfig, ...]

    @classmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        naming_rules = (
            (*DIFFUSERS_LAYER_RULES, *_list_diffusers_block_rules(names))
            if "conv_in.weight" in names
            else UNCONVERTED_ATTENTION_RULES
        )
        return KeyMap((*naming_rules, *_list_conversion_repairs(names), *FUSION_RULES))

    @classmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        require_settings(settings, SUPPORTED_SETTINGS)
        model_channels, in_channels = shapes["input_blocks.0.0.weight"][:2]
        cross_attention_dim = next(
            (shape[1] for name, shape in shapes.items() if name.endswith("attn2.to_kv.weight")), 0
        )
        # Diffusers' `attention_head_dim` is a number of heads: one for all resolutions, or one for each.
        configured_heads = settings.get("num_attention_heads") or settings.get("attention_head_dim")
        level = 0

        def get_num_heads(channels: int) -> int:
            default_num_heads = 8 if cross_attention_dim == SD1_CROSS_ATTENTION_DIM else channels // 64
            num_heads = (
                configured_heads[level] if isinstance(configured_heads, list) else configured_heads or default_num_heads
            )
            return require_divisor(num_heads, channels, "the number of attention heads")

        def read_block(prefix: str) -> BlockConfig:
            nonlocal level
            block_names = [name for name in shapes if name.startswith(f"{prefix}.")]
            layers = []
            for name in (f"{prefix}.{layer_index}" for layer_index in list_layer_indices(block_names, prefix)):
                if f"{name}.op.weight" in shapes:
                    layers.append(LayerConfig(name, "down", shapes[f"{name}.op.weight"][0]))
                    level += 1
                elif f"{name}.conv.weight" in shapes:
                    layers.append(LayerConfig(name, "up", shapes[f"{name}.conv.weight"][0]))
                    level -= 1
                elif num_layers := len(list_layer_indices(block_names, f"{name}.transformer_blocks")):
                    channels = shapes[f"{name}.proj_in.weight"][0]
                    layers.append(LayerConfig(name, "transformer", channels, num_layers, get_num_heads(channels)))
                else:
                    layers.append(LayerConfig(name, "residual", shapes[f"{name}.in_layers.2.weight"][0]))
            return tuple(layers)

        return cls(
            in_channels=in_channels,
            out_channels=shapes["out.2.weight"][0] if cls.has_decoder else 0,
            model_channels=model_channels,
            cross_attention_dim=cross_attention_dim,
            vector_dim=shapes.get("label_emb.0.0.weight", (0, 0))[1],
            norm_num_groups=require_divisor(settings.get("norm_num_groups", 32), model_channels, "norm_num_groups"),
            down_blocks=tuple(
                read_block(f"input_blocks.{index}") for index in list_layer_indices(shapes, "input_blocks")[1:]
            ),
            mid_block=read_block("middle_block"),
            up_blocks=tuple(
                read_block(f"output_blocks.{index}") for index in list_layer_indices(shapes, "output_blocks")
            ),
        )

    def iter_layers(self) -> Iterator[tuple[LayerConfig, int, int, float]]:
        """Yield (layer, input channels, stride, live skip-connection values per latent pixel) in execution order."""
        channels, stride = self.model_channels, 1.0
        skips = [(channels, stride)]
        for block_index, block in enumerate((*self.down_blocks, self.mid_block, *self.up_blocks)):
            for layer in block:
                if block_index > len(self.down_blocks) and layer.kind == "residual":
                    if not skips or skips[-1][1] != stride:
                        raise ModelLoadError(f"{layer.name} has no matching input block")
                    channels += skips.pop()[0]
                yield (
                    layer,
                    channels,
                    int(stride),
                    sum(skip_channels / skip_stride**2 for skip_channels, skip_stride in skips),
                )
                channels = layer.channels
                stride *= {"down": 2, "up": 0.5}.get(layer.kind, 1)
            if block_index < len(self.down_blocks):
                skips.append((channels, stride))
        if skips and self.has_decoder:
            raise ModelLoadError(f"output blocks are missing for {len(skips)} of its skip connections")

    def iter_tensor_shapes(self) -> ShapeEntries:
        time_embed_dim = 4 * self.model_channels
        yield from iter_affine_shapes("time_embed.0", time_embed_dim, self.model_channels)
        yield from iter_affine_shapes("time_embed.2", time_embed_dim, time_embed_dim)
        if self.vector_dim:
            yield from iter_affine_shapes("label_emb.0.0", time_embed_dim, self.vector_dim)
            yield from iter_affine_shapes("label_emb.0.2", time_embed_dim, time_embed_dim)
        yield from iter_affine_shapes("input_blocks.0.0", self.model_channels, self.in_channels, 3, 3)
        for layer, in_channels, _, _ in self.iter_layers():
            name, channels = layer.name, layer.channels
            if layer.kind == "residual":
                yield from iter_affine_shapes(f"{name}.emb_layers.1", channels, time_embed_dim)
                yield from iter_affine_shapes(f"{name}.in_layers.0", in_channels)
                yield from iter_affine_shapes(f"{name}.in_layers.2", channels, in_channels, 3, 3)
                if in_channels != channels:
                    yield from iter_affine_shapes(f"{name}.skip_connection", channels, in_channels)
                yield from iter_affine_shapes(f"{name}.out_layers.0", channels)
                yield from iter_affine_shapes(f"{name}.out_layers.3", channels, channels, 3, 3)
            elif layer.kind == "transformer":
                yield from iter_affine_shapes(f"{name}.norm", in_channels)
                yield from iter_affine_shapes(f"{name}.proj_in", channels, in_channels)
                for index in range(layer.num_layers):
                    yield from self._list_transformer_block_tensors(f"{name}.transformer_blocks.{index}", channels)
                yield from iter_affine_shapes(f"{name}.proj_out", in_channels, channels)
            else:
                yield from iter_affine_shapes(
                    f"{name}.{'op' if layer.kind == 'down' else 'conv'}", channels, in_channels, 3, 3
                )
        if self.has_decoder:
            yield from iter_affine_shapes("out.0", self.model_channels)
            yield from iter_affine_shapes("out.2", self.out_channels, self.model_channels, 3, 3)

    def _list_transformer_block_tensors(self, name: str, channels: int) -> ShapeEntries:
        for norm in ("norm1", "norm2", "norm3"):
            yield from iter_affine_shapes(f"{name}.{norm}", channels)
        yield f"{name}.attn1.to_qkv.weight", (3 * channels, channels)
        yield from iter_affine_shapes(f"{name}.attn1.to_out.0", channels, channels)
        yield f"{name}.attn2.to_q.weight", (channels, channels)
        yield f"{name}.attn2.to_kv.weight", (2 * channels, self.cross_attention_dim)
        yield from iter_affine_shapes(f"{name}.attn2.to_out.0", channels, channels)
        yield from iter_affine_shapes(f"{name}.ff.net.0.proj", 8 * channels, channels)
        yield from iter_affine_shapes(f"{name}.ff.net.2", channels, 4 * channels)

    def is_int8_faster(self, name: str, shape: Shape) -> bool:
        """Select the widest convolutions after three downsamplings, where too few pixels remain for Winograd to win."""
        layers = [layer for block in self.down_blocks for layer in block]
        is_low_resolution = sum(layer.kind == "down" for layer in layers) >= 3 and min(shape[:2]) >= layers[-1].channels
        return is_low_resolution and len(shape) == 4 and not name.endswith(".op.weight")

    def estimate_activation_count(self, workload: Workload) -> int:
        count_per_pixel, count_per_token, max_channels = 0.0, 0, 0
        for layer, in_channels, stride, skip_count in self.iter_layers():
            channels = layer.channels
            is_fused = workload.uses_fused_kernels and channels >= MIN_FUSED_CHANNELS
            live_channels = {
                # The feed-forward's 8x projection and gated activation; if fused, the attention inputs.
                "transformer": (9 if workload.uses_fused_kernels else 17) * channels,
                "residual": in_channels + 3 * channels
                if is_fused
                else max(3 * in_channels, in_channels + 5 * channels),
                "down": 2 * in_channels,
                "up": (5 if is_fused else 10) * in_channels,
            }[layer.kind]
            count_per_pixel = max(count_per_pixel, skip_count + live_channels / stride**2)
            count_per_token += 2 * channels * layer.num_layers  # the cached cross-attention keys and values
            max_channels = max(max_channels, channels)
        prompt_count = sum(workload.prompt_tokens) * (count_per_token + 2 * self.cross_attention_dim + 4 * max_channels)
        return int(
            workload.batch_size * count_per_pixel * workload.latent_height * workload.latent_width + prompt_count
        )
