"""SD3 and SD 3.5."""

from dataclasses import replace

from sdcli.families import mmdit_signatures
from sdcli.families.flow_spec import (
    FlowFamilySpec,
    FlowVariant,
    describe_assumption,
    make_constant_shift,
    make_euler_sampling,
)
from sdcli.families.flux1.spec import FLUX1_FALLBACK_POLYNOMIAL
from sdcli.families.roles import CLIP_L, T5, VAE
from sdcli.families.sd3.latent_space import SD3_LATENT_SPACE, SD3_PROJECTION
from sdcli.networks.clip.config import ClipConfig
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.options.models import ModelOptions
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import ModelParts, VaeFormat
from sdcli.specs.model_part import ModelPart, RoleName

CLIP_G = replace(
    CLIP_L, name=RoleName.CLIP_G, subdirectory="text_encoder_2", prefixes=("text_encoders.clip_g.transformer.",)
)
OPTIONAL_T5 = replace(T5, subdirectory="text_encoder_3", optional=True)
MAX_MEDIUM_DEPTH = 24


class Sd3Spec(FlowFamilySpec):
    name = "sd3"
    title = "SD3"
    pipeline_path = "sd3:Sd3Pipeline"
    companion_roles = (CLIP_L, CLIP_G, OPTIONAL_T5, VAE)
    text_encoder_variants = ("clip_l", "clip_g", "t5xxl")
    vae_formats = (VaeFormat(16),)
    latent_space = SD3_LATENT_SPACE
    preview_projections = (SD3_PROJECTION,)
    teacache_polynomial = FLUX1_FALLBACK_POLYNOMIAL

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        if mmdit_signatures.has_flux_blocks(signature) or mmdit_signatures.has_qwen_image_blocks(signature):
            return False
        if (adapter_depth := mmdit_signatures.get_attention_adapter_depth(signature)) is not None:
            return adapter_depth <= mmdit_signatures.MAX_SD3_DEPTH
        return signature.has_tensor("joint_blocks_|pos_embed_pos_embed|double_blocks_")

    def detect_variant(self, signature: CheckpointSignature) -> str | None:
        version = "3.5" if signature.has_tensor("ln_q|norm_q") else "3"
        is_large = signature.count_blocks("(?:joint|transformer)_blocks") > MAX_MEDIUM_DEPTH
        return f"{version}-{'large' if is_large else 'medium'}"

    def find_mismatch(self, part: ModelPart, denoiser: ModelPart, accepted_parts: ModelParts) -> str | None:
        config = part.config
        if not isinstance(config, ClipConfig):
            return super().find_mismatch(part, denoiser, accepted_parts)
        pooled_dim = denoiser.get_config(MMDiTConfig).vector_dim  # of both CLIP encoders together
        actual = f"{config.hidden_size} wide"
        if part.role.name == RoleName.CLIP_L:
            expected_size = 768 if pooled_dim == 2048 else config.hidden_size
        else:
            expected_size = pooled_dim - accepted_parts[RoleName.CLIP_L].get_config(ClipConfig).hidden_size
            if config.projection_dim not in (0, config.hidden_size):
                actual += f" and projects to {config.projection_dim}"
        return self.describe_mismatch(actual, f"{expected_size} wide")

    def select_variant(self, denoiser: ModelPart, name_hints: str, options: ModelOptions) -> FlowVariant:
        config, flow = denoiser.get_config(MMDiTConfig), make_constant_shift(3, ends_at_sigma_min=True)
        if "turbo" in name_hints:
            sampling = make_euler_sampling(4, 1, flow)
            assumption = describe_assumption("Turbo", "a base model needs --steps 40 --cfg-scale 4.5")
        else:
            steps, cfg_scale = (40, 4.5) if config.has_qk_norm else (50, 5)
            sampling = make_euler_sampling(steps, cfg_scale, flow)
            assumption = describe_assumption("a base model", "Turbo needs --steps 4 --cfg-scale 1")
        return FlowVariant(
            sampling, max_tokens=256, default_clip_skip=2, max_side=16 * config.pos_embed_size, assumption=assumption
        )
