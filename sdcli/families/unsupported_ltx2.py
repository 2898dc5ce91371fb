"""The files of LTX-2, which sdcli does not run but `-M inspect` describes in full."""

from typing import NamedTuple

from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import VaeFormat

NAME = "ltx2"
TITLE = "LTX-2"
AUDIO_VAE_CHANNELS = 8
VAE_FORMATS = (VaeFormat(AUDIO_VAE_CHANNELS), VaeFormat(128, is_temporal=True))
REQUIRED_FLAGS = ("--llm", "--vae", "--audio-vae", "--embeddings-connectors")
# A checkpoint that has a match for the pattern does not need the flag.
BUNDLED_PART_PATTERNS = {"--audio-vae": "^audio_vae_", "--embeddings-connectors": "connector"}


class AuxiliaryNetwork(NamedTuple):
    variant: str
    pattern: str
    flag: str | None


AUXILIARY_NETWORKS = (
    AuxiliaryNetwork("latent upsampler", "^initial_conv_weight", None),
    AuxiliaryNetwork("connectors", "video_connector", "--embeddings-connectors"),
    AuxiliaryNetwork("vocoder", "mel_stft", "--audio-vae"),
)


def match_checkpoint(signature: CheckpointSignature) -> bool:
    return signature.has_tensor("audio_attn1|video_to_audio_attn")


def detect_variant(signature: CheckpointSignature) -> str | None:
    if signature.has_tensor("keyframes_abs_pos"):
        return "2.5"
    return "2.3" if signature.has_tensor("to_gate_logits") else None
