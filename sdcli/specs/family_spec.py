"""The contract that every model family implements, and the model that results from reading a family's files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from sdcli.checkpoints.tensors import Checkpoint, Settings
from sdcli.errors import InvalidRequestError
from sdcli.options.models import ModelOptions
from sdcli.options.speed import TeaCachePolynomial
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.latent_format import LatentSpace, PreviewProjection
from sdcli.specs.model_part import ModelPart, NetworkRole
from sdcli.specs.network_config import NetworkConfig
from sdcli.specs.traits import ModelTraits

ModelParts = Mapping[str, ModelPart]  # by role name


class VaeFormat(NamedTuple):
    latent_channels: int
    is_temporal: bool = False  # its convolutions are 3D


class FamilySpec(ABC):
    """The networks, checkpoint signature and defaults of a model family. Subclasses must not import torch."""

    name: ClassVar[str]  # as in JSON output; specs whose variants need different pipelines or roles share one
    title: ClassVar[str]
    shared_title: ClassVar[str | None] = None  # of all the specs with this `name`, if it differs from `title`
    pipeline_path: ClassVar[str]  # "directory:class", for a class in sdcli/families/directory/pipeline.py
    denoiser: ClassVar[NetworkRole]
    companion_roles: ClassVar[tuple[NetworkRole, ...]]

    predictions: ClassVar[tuple[str, ...]]  # the accepted values of --prediction
    model_arg_keys: ClassVar[tuple[str, ...]] = ()  # the accepted keys of --model-args
    accepts_tokenizer: ClassVar[bool] = False
    supports_circular_padding: ClassVar[bool] = False
    generates_video: ClassVar[bool] = False
    teacache_polynomial: ClassVar[TeaCachePolynomial | None] = None  # coefficients from the highest power down

    # The separately published files that the family uses, for `-M inspect`.
    text_encoder_variants: ClassVar[tuple[str, ...]] = ()  # names in `detection.TEXT_ENCODERS`
    vae_formats: ClassVar[tuple[VaeFormat, ...]] = ()
    embedding_dims: ClassVar[tuple[int, ...]] = ()  # of its textual inversions and IP-Adapters

    latent_space: ClassVar[LatentSpace | None] = None  # if another family's VAE has the same tensor shapes
    latent_means: ClassVar[tuple[tuple[float, ...], ...]] = ()  # the published `latents_mean` of each of its VAEs
    preview_projections: ClassVar[tuple[PreviewProjection, ...]] = ()  # one per latent channel count

    @property
    def roles(self) -> tuple[NetworkRole, ...]:
        return self.denoiser, *self.companion_roles

    @abstractmethod
    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        """Return whether `signature` is this family's denoiser, or a LoRA or ControlNet for it.

        The conditions of all registered specs must be mutually exclusive.
        """

    def detect_variant(self, signature: CheckpointSignature) -> str | None:
        """Return the variant that `-M inspect` reports for a matching `signature`."""
        return None

    def list_conditional_roles(self, denoiser: ModelPart) -> tuple[NetworkRole, ...]:
        """Return the optional roles that this particular `denoiser` requires."""
        return ()

    def merge_settings(self, denoiser: Checkpoint, base: Checkpoint) -> Mapping[str, Settings]:
        """Return the model's configuration: the sections of `denoiser`, and those of `base` that it lacks."""
        return {**base.settings, **denoiser.settings}

    def check_options(self, options: ModelOptions) -> None:
        """Raise InvalidRequestError if `options` sets something that this family does not accept."""
        if options.prediction not in (None, *self.predictions):
            raise InvalidRequestError(f"--prediction {options.prediction} is not supported by {self.title}; remove it")
        if options.tokenizer and not self.accepts_tokenizer:
            raise InvalidRequestError(f"--tokenizer: the vocabulary of {self.title} is bundled; remove it")
        for key, value in asdict(options.model_args).items():
            if value is not None and key not in self.model_arg_keys:
                raise InvalidRequestError(f"--model-args: {self.title} does not use {key}; remove it")

    def describe_mismatch(self, actual: str, expected: str) -> str | None:
        """Return a message if the descriptions `actual` and `expected` differ."""
        return None if actual == expected else f"it is {actual}, and {self.title} needs {expected}"

    @abstractmethod
    def find_mismatch(self, part: ModelPart, denoiser: ModelPart, accepted_parts: ModelParts) -> str | None:
        """Return why `part` is incompatible with `denoiser` and `accepted_parts`, or None if it is compatible."""

    def specialize_config(self, part: ModelPart) -> NetworkConfig:
        """Return the config of `part`, restricted to the outputs that this family uses."""
        return part.config

    def count_prompt_tokens(self, settings: GenerationSettings) -> list[int]:
        """Return the token count of each guidance branch, or an empty list if `TextEncoding` determines it.

        Raises InvalidRequestError for inputs that the text encoder cannot accept.
        """
        return []

    @abstractmethod
    def infer_traits(self, parts: ModelParts, options: ModelOptions) -> ModelTraits:
        """Return the defaults and capabilities of the model that consists of `parts`."""


def describe_unsupported_channels(in_channels: int) -> str:
    """Return the `unsupported_reason` of a denoiser whose extra input channels have no known meaning."""
    return f"its denoiser has {in_channels} input channels, a layout that is not supported"


@dataclass(frozen=True)
class Model:
    """A family's networks, validated from their file headers. No tensor data has been read."""

    family: FamilySpec
    parts: ModelParts
    traits: ModelTraits
    sources: Mapping[str, Checkpoint]  # by ModelOptions field
    loras: tuple[Checkpoint, ...] = ()  # the LoRAs that patch its tensors
    lora_paths: Mapping[str, Path] = field(default_factory=dict)  # by the name in a prompt tag
    circular_padding: tuple[bool, bool] = (False, False)  # vertical and horizontal
    tokenizer_path: Path | None = None  # from --tokenizer

    @property
    def source_names(self) -> dict[str, str]:
        return {option: source.name for option, source in self.sources.items()}

    @property
    def files(self) -> set[Path]:
        sources = (*self.sources.values(), *self.loras, *(part.source for part in self.parts.values()))
        return {path for source in sources for path in source.files}
