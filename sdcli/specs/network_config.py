"""The description of a network that planning uses: its tensor names, shapes and memory, without any tensor data."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from sdcli.checkpoints.keymap import KeyMap
from sdcli.checkpoints.tensors import Settings, Shape
from sdcli.errors import ModelLoadError

Shapes = Mapping[str, Shape]
ShapeEntries = Iterator[tuple[str, Shape]]
MIN_FUSED_CHANNELS = 64  # a convolution with fewer channels gains nothing from Winograd's algorithm
MATCH_NOTHING = "(?!)"


class Bands(NamedTuple):
    """A decode that runs on the whole image down to resolution `level`, and then on `rows` of that level at a time."""

    level: int
    rows: int
    halo: int  # the number of rows outside a band that its pixels depend on


@dataclass(frozen=True)
class Workload:
    """The input sizes of one network call."""

    latent_height: int
    latent_width: int
    prompt_tokens: tuple[int, ...]  # per guidance branch
    latent_frames: int = 1
    reference_latent_pixels: int = 0  # total over the reference images that the denoiser receives
    encoded_sizes: tuple[tuple[int, int], ...] = ()  # the latent height and width of each image that the VAE encodes
    vision_patches: int = 0  # of the largest image that the vision encoder receives
    auxiliary_activation_count: int = 0  # values of other networks or a cache that stay on the device during a call
    allows_8bit_matmul: bool = False  # set by --fast
    circular_padding: bool = False  # convolutions copy their inputs to pad them
    sequential_branches: bool = False  # guidance branches run sequentially instead of as a batch
    bands: Bands | None = None
    uses_fused_kernels: bool = False  # the kernels allocate no whole-image temporaries

    @property
    def batch_size(self) -> int:
        return 1 if self.sequential_branches else len(self.prompt_tokens)

    @property
    def max_latent_pixels(self) -> int:
        """The area of the largest latent that the VAE decodes or encodes."""
        return max([self.latent_height * self.latent_width, *map(math.prod, self.encoded_sizes)])


class NetworkConfig(ABC):
    """Subclasses are frozen dataclasses whose fields are the hyperparameters of one network."""

    title: ClassVar[str]
    # Each matches a whole tensor name in every key naming convention. Only this network has matches for all of them.
    signature_patterns: ClassVar[tuple[str, ...]]
    # The following match the start of a canonical tensor name.
    block_pattern: ClassVar[str]  # the block that the tensor belongs to, which is placed on one device
    weight_group_pattern: ClassVar[str] = MATCH_NOTHING  # a group of weights that one operation needs at once
    lookup_table_pattern: ClassVar[str] = MATCH_NOTHING  # a tensor whose rows are read from the file on demand

    @classmethod
    def matches_tensor_names(cls, names: Iterable[str]) -> bool:
        """Return whether `names` has a match for each of `signature_patterns`."""
        text = "\n".join(names)
        return all(re.search(f"^(?:{pattern})$", text, re.MULTILINE) for pattern in cls.signature_patterns)

    @classmethod
    @abstractmethod
    def get_key_map(cls, names: Collection[str]) -> KeyMap:
        """Return the map from the naming convention of `names` to the network's canonical tensor names."""

    @classmethod
    def infer_settings(cls, names: Collection[str]) -> Settings:
        """Return the settings that the naming convention implies, given the `names` before they are mapped."""
        return {}

    @classmethod
    @abstractmethod
    def infer_config(cls, shapes: Shapes, settings: Settings) -> Self:
        """Return the config that `shapes` and `settings` imply. Raises KeyError if a required tensor is missing."""

    @abstractmethod
    def iter_tensor_shapes(self) -> ShapeEntries:
        """Yield the name and shape of every tensor in execution order. A 1x1 convolution is listed as a matrix."""

    @abstractmethod
    def estimate_activation_count(self, workload: Workload) -> int:
        """Return the peak number of live activation values during a call."""

    def estimate_retained_count(self, workload: Workload) -> int:
        """Return the number of this network's output values that stay allocated while the denoiser runs."""
        return 0

    def is_tensor_required(self, name: str, workload: Workload) -> bool:
        """Return whether `workload` uses the tensor `name`."""
        return True

    def is_int8_faster(self, name: str, shape: Shape) -> bool:
        """Return whether int8 beats the f32 kernels at typical sizes, for a weight outside the transformer blocks."""
        return False

    def iter_band_options(self, workload: Workload) -> Iterator[Bands]:
        """Yield the ways to run in bands that leave the output unchanged, fastest first."""
        return iter(())


def iter_affine_shapes(name: str, out_features: int, *input_shape: int, bias: bool = True) -> ShapeEntries:
    """Yield the weight and bias of the norm, linear layer or convolution `name`."""
    yield f"{name}.weight", (out_features, *input_shape)
    if bias:
        yield f"{name}.bias", (out_features,)


def iter_weight_shapes(name: str, *shape: int) -> ShapeEntries:
    """Yield the weight of the layer `name`, which has no bias."""
    return iter_affine_shapes(name, *shape, bias=False)


def list_layer_indices(names: Iterable[str], prefix: str) -> list[int]:
    """Return the sorted integers N for which one of `names` starts with `prefix.N.`."""
    start = len(prefix) + 1
    matches = (re.match(r"(\d{1,9})\.", name[start:]) for name in names if name.startswith(f"{prefix}."))
    return sorted({int(match[1]) for match in matches if match})


def require_settings(settings: Settings, supported: Mapping[str, tuple[object, ...]]) -> None:
    """Raise ModelLoadError if `settings` gives a key of `supported` a value that is not implemented."""
    for key, values in supported.items():
        if key in settings and settings[key] not in values:
            raise ModelLoadError(f"its configuration sets {key} to {settings[key]!r}, which is not supported")


def require_divisor(value: object, dividend: int, key: str) -> int:
    """Return `value`, the setting `key`, if it is a positive integer that divides `dividend`."""
    if not isinstance(value, int) or value < 1 or dividend % value:
        raise ModelLoadError(f"{key} is {value!r}, which does not divide its width of {dividend}")
    return value


def read_head_dim(settings: Settings, hidden_size: int, default: int) -> int:
    """Return the attention head size. `settings` may give that size, the number of heads, or neither."""
    for key in ("num_heads", "num_attention_heads"):
        if key in settings:
            return hidden_size // require_divisor(settings[key], hidden_size, key)
    return require_divisor(settings.get("attention_head_dim", default), hidden_size, "attention_head_dim")


def get_positive_setting[Number: (int, float)](settings: Settings, key: str, default: Number) -> Number:
    """Return `settings[key]`, which must be a positive finite number, or `default` if it is absent or null."""
    value = settings.get(key)
    if value is None:
        return default
    if type(value) not in (int, type(default)) or not 0 < value < math.inf:
        raise ModelLoadError(f"its configuration sets {key} to {value!r}, not a positive number")
    return value


def read_rope_sections(settings: Settings, key: str, default: Shape, total: int) -> Shape:
    """Return the number of a head's rotary channels for each position axis. They must add up to `total`."""
    sizes = settings.get(key) or default
    if len(sizes) != len(default) or any(type(size) is not int or size < 0 for size in sizes) or sum(sizes) != total:
        raise ModelLoadError(f"{key} is {sizes!r}, which does not add up to {total}")
    return tuple(sizes)
