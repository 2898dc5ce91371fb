"""sd-cli's flags that are not implemented. Each is rejected with an error that names it, never ignored."""

_FLAGS_WITHOUT_ALTERNATIVE = """
--uncond-diffusion-model --embeddings-connectors --vae-format --audio-vae --motion-module --photo-maker --pulid-weights
--qwen-image-layers --pm-id-images-dir --pm-id-embed-path --pm-style-strength --pulid-id-embedding --pulid-id-weight
--ref-video --ref-video-audio --ref-audio --extra-tiling-args --imat-in --imat-out --ad-model --ad-prompt
--ad-negative-prompt --extra-ad-args --compression-quality --audio-encoder --audio --segmented-compute --attn-type
--flash-attn --sage-attn --conv-direct --linear-type --batched-cfg --conditioning-cache-size --control-type --script
--check --dgl-arg --dgl-input --tensor --run-once --list-builtins --write-builtins --check-builtins --autodl
--download-threads --allow-download-dir --allow-download-host
"""
_ALTERNATIVES = {
    "--rpc-servers": "to distribute jobs across hosts, run --jobs under torchrun (see docs/jobs.md)",
    # Older scripts use these flags, which sd-cli has since replaced.
    "--chroma-disable-dit-mask": "use --model-args chroma_use_dit_mask=false",
    "--chroma-enable-t5-mask": "use --model-args chroma_use_t5_mask=true",
    "--chroma-t5-mask-pad": "use --model-args chroma_t5_mask_pad=N",
    "--qwen-image-zero-cond-t": "use --model-args qwen_image_zero_cond_t=true",
}
UNSUPPORTED_FLAGS = frozenset((*_FLAGS_WITHOUT_ALTERNATIVE.split(), *_ALTERNATIVES))


def describe_unsupported_flag(name: str) -> str:
    return f"{name} is not supported; {_ALTERNATIVES.get(name, 'remove it')}"
