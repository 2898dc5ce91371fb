"""The tensor-name features that distinguish the families built on `networks/mmdit`, in every key naming convention."""

from sdcli.specs.checkpoint_signature import CheckpointSignature

TEXT_PROJECTION = "(txt_in|context_embedder)"
PUBLISHED_HIDDEN_SIZE = 3072  # of every single-stream model except the larger FLUX.2 models
MAX_SD3_DEPTH = 38


def has_base_weights(signature: CheckpointSignature) -> bool:
    """Return whether `signature` is a network, in which a missing layer is significant, instead of an adapter."""
    return signature.has_tensor(f"{TEXT_PROJECTION}_weight$")


def has_flux_blocks(signature: CheckpointSignature) -> bool:
    """Return whether `signature` has the double-stream and single-stream blocks of FLUX and its derivatives."""
    if signature.has_tensor("single_(transformer_)?blocks_|stream_modulation|distilled_guidance_layer"):
        return True
    return signature.has_tensor("double_blocks_") and not signature.has_tensor("(pos_embed|txt_norm_weight)$")


def has_approximator(signature: CheckpointSignature) -> bool:
    """Return whether one small network computes every modulation, as in Chroma."""
    return signature.has_tensor("distilled_guidance_layer")


def has_guidance_embedder(signature: CheckpointSignature) -> bool:
    return signature.has_tensor("guidance_(in|embedder)")


def get_hidden_size(signature: CheckpointSignature) -> int:
    return signature.get_in_features("(img_attn_qkv|attn_to_k|linear1|to_qkv_mlp_proj)") or PUBLISHED_HIDDEN_SIZE


def has_flux2_blocks(signature: CheckpointSignature) -> bool:
    """Return whether the blocks have FLUX.2's shared modulation and gated MLPs. An adapter's shapes imply them."""
    if not has_flux_blocks(signature) or has_approximator(signature):
        return False
    if signature.has_tensor("stream_modulation|to_qkv_mlp_proj|ff_linear_in"):
        return True
    if has_base_weights(signature):
        return False
    hidden_size = get_hidden_size(signature)
    return (
        hidden_size != PUBLISHED_HIDDEN_SIZE
        or signature.get_out_features("linear1") == 9 * hidden_size
        or signature.get_out_features("img_mlp_0") == 6 * hidden_size
    )


def has_flux1_blocks(signature: CheckpointSignature) -> bool:
    """Return whether each block has its own modulation and an ungated MLP, as in FLUX.1 and LongCat-Image."""
    return has_flux_blocks(signature) and not has_approximator(signature) and not has_flux2_blocks(signature)


def has_pooled_text_input(signature: CheckpointSignature) -> bool:
    """Return whether the denoiser takes CLIP's pooled output. For an adapter, the text input size implies it."""
    if has_base_weights(signature):
        return signature.has_tensor("vector_in_|time_text_embed_text_embedder_")
    return signature.get_in_features(TEXT_PROJECTION) != 3584  # the hidden size of Qwen2.5-VL


def has_qwen_image_blocks(signature: CheckpointSignature) -> bool:
    return signature.has_tensor(r"transformer_blocks_\d+_(img|txt)_(mod|mlp)|txt_norm_weight$")


def get_attention_adapter_depth(signature: CheckpointSignature) -> int | None:
    """Return the block count of a LoRA on diffusers' attention layers, or None if `signature` is not one.

    Many architectures use these layer names, so they identify only a LoRA, and only together with its depth.
    """
    if not signature.has_tensor(r"transformer_blocks_\d+_attn_(add_k_proj|to_k)_(lo|hada)"):
        return None
    return signature.count_blocks("transformer_blocks")
