"""The network roles that several families share."""

from dataclasses import replace

from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.clip.config import ClipConfig
from sdcli.networks.clip_vision.config import ClipVisionConfig
from sdcli.networks.llm.config import LlmConfig, VisionConfig
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.networks.t5.config import T5Config
from sdcli.specs.model_part import DENOISER_PREFIXES, ComponentName, NetworkRole, RoleName

LLM_PREFIXES = (
    "text_encoders.llm.",
    *(f"text_encoders.{name}.transformer." for name in ("qwen3_4b", "qwen3_8b", "qwen25_7b", "mistral3_24b")),
)

MMDIT = NetworkRole(
    RoleName.DIFFUSION_MODEL, ComponentName.DIFFUSION, MMDiTConfig, "transformer", DENOISER_PREFIXES, overflows_f16=True
)
VAE = NetworkRole(RoleName.VAE, ComponentName.VAE, VaeConfig, "vae", ("first_stage_model.",), overflows_f16=True)
CLIP_L = NetworkRole(
    RoleName.CLIP_L, ComponentName.TEXT_ENCODER, ClipConfig, "text_encoder", ("text_encoders.clip_l.transformer.",)
)
T5 = NetworkRole(
    RoleName.T5XXL, ComponentName.TEXT_ENCODER, T5Config, "text_encoder_2", ("text_encoders.t5xxl.transformer.",)
)
LLM = NetworkRole(RoleName.LLM, ComponentName.TEXT_ENCODER, LlmConfig, "text_encoder", LLM_PREFIXES, overflows_f16=True)
LLM_VISION = replace(
    LLM, name=RoleName.LLM_VISION, config_class=VisionConfig, optional=True, shares_file_with=RoleName.LLM
)
CLIP_VISION = NetworkRole(
    RoleName.CLIP_VISION, ComponentName.CLIP_VISION, ClipVisionConfig, "image_encoder", ("clip_vision.",), optional=True
)
