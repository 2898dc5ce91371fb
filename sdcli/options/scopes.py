"""The modes and families in which a flag has an effect. Each flag declares its scope, or takes that of its group."""

from enum import Enum
from typing import NamedTuple

GENERATION_MODES = ("img_gen", "vid_gen")
MODES = (*GENERATION_MODES, "upscale", "convert", "metadata", "inspect")


class Capability(Enum):
    """A property that only some families have. The value completes "it needs ..."."""

    VAE = "a model with a VAE"
    SAMPLED_ENCODING = "a model whose VAE encoding is sampled"
    TEXT_ENCODER = "a model with a separate text encoder"
    CLIP_SKIP = "a model with a CLIP text encoder"
    EMBEDDINGS = "SD 1.x, SD 2.x or SDXL"
    FLOW = "a flow model"
    GUIDANCE = "a model that takes guidance as an input (see --cfg-scale)"
    TIMESTEP_SHIFT = "an SDXL model with discrete timesteps"
    SKIP_LAYERS = "a model whose blocks can be skipped"
    REFERENCE_IMAGES = "a model that takes reference images"


class FlagScope(NamedTuple):
    modes: tuple[str, ...] = GENERATION_MODES
    capability: Capability | None = None
    required_flags: tuple[str, ...] = ()  # of which at least one must be enabled
    overriding_flags: tuple[str, ...] = ()  # any of which replaces it


def require_flags(*names: str, capability: Capability | None = None) -> FlagScope:
    """Return the scope of a generation flag that modifies one of the flags `names`."""
    return FlagScope(capability=capability, required_flags=names)


def require_capability(capability: Capability) -> FlagScope:
    return FlagScope(capability=capability)


ALL_MODES = FlagScope(MODES)
GENERATION = FlagScope()
VIDEO = FlagScope(("vid_gen",))
METADATA = FlagScope(("metadata",))
IMAGE_OUTPUT = FlagScope((*GENERATION_MODES, "upscale"))
FILE_OUTPUT = FlagScope((*GENERATION_MODES, "upscale", "convert"))
WEIGHTS = FlagScope((*GENERATION_MODES, "convert"))
MODEL_PART = FlagScope((*GENERATION_MODES, "convert", "inspect"))
MODEL_ADDON = FlagScope((*GENERATION_MODES, "inspect"))
