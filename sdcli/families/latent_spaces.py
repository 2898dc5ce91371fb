"""Rejects an autoencoder of another latent space, which has the same tensor shapes and would give wrong colors."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from sdcli.errors import ModelLoadError
from sdcli.families.detection import identify_checkpoint
from sdcli.families.name_hints import get_name_hints
from sdcli.families.registry import FAMILIES
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.specs.family_spec import FamilySpec
from sdcli.specs.latent_format import LatentSpace
from sdcli.specs.model_part import ModelPart, RoleName

STATISTICS_TOLERANCE = 0.01
DIFFUSERS_DEFAULT_SCALING_FACTOR = 0.18215  # conversions leave it in the configuration of any VAE
LATENT_SPACES_BY_FAMILY = {family.name: family.latent_space for family in FAMILIES if family.latent_space}


class Evidence(NamedTuple):
    origin: str  # for the error message
    spaces: list[LatentSpace]


def check_latent_space(flag: str, autoencoder: ModelPart, family: FamilySpec, denoiser: ModelPart) -> None:
    """Raise ModelLoadError if the most reliable evidence places `autoencoder` in another latent space than `family`.

    An autoencoder without evidence, or from the file of `denoiser`, is accepted.
    """
    path, expected = autoencoder.source.path, family.latent_space
    if path == denoiser.source.path:
        return
    if _has_other_statistics(autoencoder, family, denoiser):
        raise ModelLoadError(
            f"{flag}: {path} has another latent space than {family.title}, according to latents_mean in its "
            "configuration; pass the VAE that was published with the model"
        )
    if expected is None:
        return
    known_spaces = dict.fromkeys(LATENT_SPACES_BY_FAMILY.values())
    candidates = [space for space in known_spaces if space.channels == expected.channels]
    accepted = {expected}
    model_scale = denoiser.source.settings.get("vae", {}).get("scaling_factor")
    if model_scale != DIFFUSERS_DEFAULT_SCALING_FACTOR:
        accepted.update(space for space in candidates if space.scaling_factor == model_scale)
    evidence = next((evidence for evidence in _collect_evidence(autoencoder, candidates) if evidence.spaces), None)
    if evidence and accepted.isdisjoint(evidence.spaces):
        replacement = expected.tiny_vae_name if autoencoder.role.name == RoleName.TAESD else expected.vae_name
        raise ModelLoadError(
            f"{flag}: {path} is for the latent space of {evidence.spaces[0].title}, according to "
            f"{evidence.origin}, and would give wrong colors with {family.title}; pass {replacement} instead"
        )


def _collect_evidence(autoencoder: ModelPart, candidates: Sequence[LatentSpace]) -> Iterator[Evidence]:
    """Yield the evidence in order of reliability."""
    source, scale = autoencoder.source, autoencoder.settings.get("scaling_factor")

    def match_text(text: str) -> list[LatentSpace]:
        return [space for space in candidates if re.search(space.name_pattern, text.lower())]

    by_scale = [space for space in candidates if space.scaling_factor == scale]
    scale_evidence = Evidence(f"its scaling_factor of {scale}", by_scale)
    if scale != DIFFUSERS_DEFAULT_SCALING_FACTOR:
        yield scale_evidence
    if (identity := identify_checkpoint(source)).kind == "checkpoint":
        denoiser_space = LATENT_SPACES_BY_FAMILY.get(identity.family or "")
        yield Evidence("its denoiser", [space for space in candidates if space == denoiser_space])
    yield Evidence("its modelspec.architecture", match_text(source.metadata.get("modelspec.architecture", "")))
    yield Evidence("its name or title (correct that if it is wrong)", match_text(get_name_hints(autoencoder)))
    origin = PureWindowsPath(str(autoencoder.settings.get("_name_or_path", "")))  # accepts both separators
    yield Evidence("its _name_or_path", match_text(origin.parent.name if origin.name == "vae" else origin.name))
    yield scale_evidence


def _has_other_statistics(autoencoder: ModelPart, family: FamilySpec, denoiser: ModelPart) -> bool:
    """Return whether a VAE of Wan's architecture has other per-channel `latents_mean` values than the model."""
    config, actual = autoencoder.config, autoencoder.settings.get("latents_mean")
    if not isinstance(config, VaeConfig) or config.norm_num_groups or not isinstance(actual, list):
        return False
    upstream_means = next((means for means in family.latent_means if len(means) == len(actual)), ())
    expected = denoiser.source.settings.get("vae", {}).get("latents_mean") or upstream_means
    try:
        return any(abs(mean - other) > STATISTICS_TOLERANCE for mean, other in zip(actual, expected, strict=True))
    except (TypeError, ValueError):
        return True
