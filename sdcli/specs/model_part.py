"""The roles that networks have in a model, and the networks that fill them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from sdcli.checkpoints.tensors import Checkpoint, FusedTensor, Settings
from sdcli.errors import SdcliError
from sdcli.options.table import FLAGS
from sdcli.specs.network_config import NetworkConfig, get_positive_setting


class RoleName(StrEnum):
    """Each value is the name of the option field that selects the network's file."""

    DIFFUSION_MODEL = "diffusion_model"
    HIGH_NOISE_DIFFUSION_MODEL = "high_noise_diffusion_model"
    CLIP_L = "clip_l"
    CLIP_G = "clip_g"
    T5XXL = "t5xxl"
    LLM = "llm"
    LLM_VISION = "llm_vision"
    CLIP_VISION = "clip_vision"
    VAE = "vae"
    TAESD = "taesd"
    CONTROL_NET = "control_net"
    IP_ADAPTER = "ip_adapter"
    UPSCALE_MODEL = "upscale_model"
    HIRES_UPSCALER = "hires_upscaler"


class ComponentName(StrEnum):
    """The groups of networks that are placed and loaded as a unit. The values follow sd-cli's module names."""

    TEXT_ENCODER = "te"
    CLIP_VISION = "clipvision"
    DIFFUSION = "diffusion"
    HIGH_NOISE = "high_noise"
    CONTROL_NET = "controlnet"
    VAE = "vae"
    PREVIEW = "preview"
    UPSCALER = "upscaler"


DENOISER_COMPONENTS = (ComponentName.DIFFUSION, ComponentName.HIGH_NOISE)
DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.")


@dataclass(frozen=True)
class NetworkRole:
    """The function of one network in a family, and where checkpoints store its tensors."""

    name: RoleName
    component: ComponentName
    config_class: type[NetworkConfig]
    subdirectory: str  # in a diffusers directory; also the name of its configuration section
    prefixes: tuple[str, ...]  # of its tensor names in a single file; sd-cli uses the first
    overflows_f16: bool = False
    optional: bool = False
    shares_file_with: str | None = None  # the option field whose file may also contain this network
    standalone_layout: "NetworkRole | None" = None  # the role whose prefixes a separate file of this network uses

    @property
    def flag(self) -> str:
        return FLAGS[self.name].name


@dataclass(frozen=True)
class ModelPart:
    """The network that fills `role`, with references to its tensors under their canonical names."""

    role: NetworkRole
    config: NetworkConfig
    tensors: Mapping[str, FusedTensor]
    settings: Settings
    source: Checkpoint

    def get_config[Config: NetworkConfig](self, config_class: type[Config]) -> Config:
        """Return `config`. Raises TypeError unless it is an instance of `config_class`."""
        if not isinstance(self.config, config_class):
            raise TypeError(f"{self.role.name} has a {type(self.config).__name__}, expected {config_class.__name__}")
        return self.config

    def get_positive_setting(self, section: str, key: str, default: float) -> float:
        """Return `key` of `section` in the configuration of this part's checkpoint, or `default` if it is absent.

        The denoiser's settings apply even where another part is replaced.
        """
        try:
            return get_positive_setting(self.source.settings.get(section, {}), key, float(default))
        except SdcliError as error:
            raise error.add_prefix(f"{self.source.path}: ") from error
