"""The supported model families. Their order affects only the order in which they are listed."""

from sdcli.families.chroma.spec import ChromaSpec
from sdcli.families.flux1.spec import Flux1Spec
from sdcli.families.flux2.spec import Flux2DevSpec, Flux2KleinSpec
from sdcli.families.hunyuan_image.spec import HunyuanImageSpec
from sdcli.families.longcat.spec import LongCatSpec
from sdcli.families.qwen_image.spec import QwenImageSpec
from sdcli.families.sd3.spec import Sd3Spec
from sdcli.families.sensenova.spec import SenseNovaSpec
from sdcli.families.stable_diffusion.spec import Sd1Spec, Sd2Spec, SdxlRefinerSpec, SdxlSpec
from sdcli.families.wan.spec import WanSpec, WanTwoDirectorySpec
from sdcli.families.z_image.spec import ZImageSpec
from sdcli.specs.family_spec import FamilySpec
from sdcli.specs.latent_format import PreviewProjection
from sdcli.specs.model_part import NetworkRole

FAMILIES: tuple[FamilySpec, ...] = (
    Sd1Spec(),
    Sd2Spec(),
    SdxlSpec(),
    SdxlRefinerSpec(),
    Sd3Spec(),
    Flux1Spec(),
    ChromaSpec(),
    Flux2DevSpec(),
    Flux2KleinSpec(),
    ZImageSpec(),
    QwenImageSpec(),
    LongCatSpec(),
    SenseNovaSpec(),
    HunyuanImageSpec(),
    WanTwoDirectorySpec(),
    WanSpec(),
)
# One representative role for each option field that a family uses.
ROLES: dict[str, NetworkRole] = {role.name: role for family in FAMILIES for role in family.roles}


def find_preview_projection(family_name: str, latent_channels: int) -> PreviewProjection | None:
    """Return the projection for `--preview proj`, or None if the family has none for `latent_channels`."""
    families = (family for family in FAMILIES if family.name == family_name)
    projections = (projection for family in families for projection in family.preview_projections)
    return next((projection for projection in projections if len(projection.matrix) == latent_channels), None)
