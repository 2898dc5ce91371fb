"""The tensor names and shapes of unsupported networks, especially those that resemble a supported network."""

from typing import NamedTuple


class Dimension(NamedTuple):
    tensor_name: str
    axis: int
    size: int


class Signature(NamedTuple):
    """Each marker is a tensor name prefix, relative to the network's prefix. `|` separates alternatives."""

    title: str
    markers: tuple[str, ...]
    excluded_marker: str = ""
    dimensions: tuple[Dimension, ...] = ()


WAN_MARKER = "patch_embedding."
SD_UNET_MARKER = "input_blocks.|down_blocks."
LUMINA_MARKER = "cap_embedder."
SDXS_KEY_WEIGHT = (
    "output_blocks.4.1.transformer_blocks.0.attn1.to_k.weight|output_blocks.7.1.transformer_blocks.0.attn1.to_k.weight"
    "|up_blocks.2.attentions.1.transformer_blocks.0.attn1.to_k.weight"
)
# All tables are keyed by the identifier that `-M inspect` reports. The first match applies.
DENOISERS = {
    # Derived from Stable Diffusion's UNet
    "svd": Signature(
        "Stable Video Diffusion",
        ("input_blocks.1.1.time_stack.|input_blocks.1.1.time_mixer.|down_blocks.0.resnets.0.temporal_res_block.",),
    ),
    "animatediff": Signature("AnimateDiff", ("down_blocks.0.motion_modules.",)),
    "zero123": Signature("Stable Zero123", (SD_UNET_MARKER, "cc_projection.")),
    "sdpose": Signature("SDPose", (SD_UNET_MARKER, "heatmap_head.")),
    "kolors": Signature("Kolors", (SD_UNET_MARKER,), dimensions=(Dimension("encoder_hid_proj.weight", 1, 4096),)),
    "sd-x4-upscaler": Signature("the SD x4 upscaler", (SD_UNET_MARKER, "label_emb.weight|class_embedding.weight")),
    "sd2-unclip": Signature(
        "SD 2.x unCLIP or Lotus",
        ("label_emb.0.0.",),
        dimensions=(Dimension("input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight", 1, 1024),),
    ),
    "sdxs-0.9": Signature(
        "SDXS-512-0.9",
        (SD_UNET_MARKER,),
        dimensions=(Dimension(SDXS_KEY_WEIGHT, 0, 320), Dimension(SDXS_KEY_WEIGHT, 1, 1024)),
    ),
    "stable-cascade": Signature("Stable Cascade", ("clf.1.",)),
    # Derived from FLUX and SD3
    "flux3": Signature("FLUX.3", ("txt_mode_blocks.",)),
    "sefi-image": Signature("SeFi-Image", ("dual_time_embed.",)),
    "chroma-radiance": Signature("Chroma Radiance", ("nerf_blocks.|nerf_final_layer",)),
    "ovis-image": Signature("Ovis-Image", ("double_blocks.0.img_mlp.gate_proj.|context_embedder_norm.",)),
    "flex2": Signature("Flex.2", ("double_blocks.",), dimensions=(Dimension("img_in.weight", 1, 196),)),
    "step1x-edit": Signature("Step1X-Edit", ("double_blocks.|single_transformer_blocks.", "connector.S.")),
    "hunyuan-video": Signature(
        "HunyuanVideo or HunyuanImage 2.1", ("txt_in.individual_token_refiner.|context_embedder.token_refiner.",)
    ),
    "hunyuan3d": Signature("Hunyuan3D", ("latent_in.", "double_blocks.")),
    "joyimage": Signature("JoyImage", ("double_blocks.0.attn.img_attn_qkv.",)),
    "hidream": Signature("HiDream-I1", ("double_stream_blocks.", "caption_projection.0.")),
    "fibo": Signature("FIBO", ("single_transformer_blocks.", "caption_projection.0.")),
    "auraflow": Signature("AuraFlow", ("double_layers.|joint_transformer_blocks.",)),
    "bria": Signature(
        "Bria 3",
        ("single_transformer_blocks.", "time_embed.timestep_embedder."),
        dimensions=(Dimension("context_embedder.weight", 1, 4096),),
    ),
    "pan2": Signature("PAN 2", ("transformer_blocks.0.scale_shift_table_context",)),
    "mmdit-context-processor": Signature("MMDiT with a context processor", ("joint_blocks.", "context_processor.")),
    # Derived from Qwen-Image
    "qwen-image-2.1": Signature("Qwen-Image 2.1", ("txt_in.text_norm.",)),
    "qwen-image-layered": Signature("Qwen-Image-Layered", ("time_text_embed.addition_t_embedding.",)),
    "nucleus-image": Signature("Nucleus-Image", ("transformer_blocks.3.img_mlp.experts.",)),
    "lens": Signature("Lens", ("transformer_blocks.0.img_mlp.w1.",)),
    "mage-flow": Signature("Mage-Flow", ("txt_norm.",), dimensions=(Dimension("txt_norm.weight", 0, 2560),)),
    "krea2": Signature("Krea 2", ("txtfusion.|text_fusion.",)),
    # Derived from Z-Image
    "boogu-image": Signature("Boogu-Image", ("double_stream_layers.0.img_instruct_attn.",)),
    "omnigen2": Signature("OmniGen2", ("time_caption_embed.", "ref_image_refiner.")),
    "llada-image": Signature("LLaDA-Image", ("sigvq_embedder.",)),
    "z-image-pixel": Signature("Z-Image in pixel space", (LUMINA_MARKER, "dec_net.|local_decoder.")),
    "newbie": Signature("NewBie", (LUMINA_MARKER, "clip_text_pooled_proj.")),
    "lumina2": Signature("Lumina 2", (LUMINA_MARKER,), dimensions=(Dimension("cap_embedder.1.weight", 0, 2304),)),
    "ming-image": Signature("Ming-Image", ("__ming_image__",)),
    "fibo2": Signature("Fibo 2.0", ("perceiver.latent_queries",)),
    "ideogram4": Signature("Ideogram 4 or 4.6", ("embed_image_indicator.",)),
    "moss-image": Signature("MOSS-Image", ("shared_block_modulation.",)),
    "ernie-image": Signature("ERNIE-Image", ("layers.0.adaLN_sa_ln.",)),
    # Derived from Wan
    "wan-s2v": Signature("Wan 2.2 S2V", (WAN_MARKER, "casual_audio_encoder.|audio_injector.")),
    "wan-animate": Signature("Wan Animate", (WAN_MARKER, "face_adapter.")),
    "wan-camera": Signature("Wan Fun Camera", (WAN_MARKER, "control_adapter.")),
    "wan-humo": Signature("HuMo", (WAN_MARKER, "audio_proj.audio_proj_glob_1.")),
    "wan-multitalk": Signature("MultiTalk or InfiniteTalk", (WAN_MARKER, "blocks.0.audio_cross_attn.")),
    "wan-scail": Signature("SCAIL", (WAN_MARKER, "patch_embedding_pose.|patch_embedding_mask.")),
    "wan-dancer": Signature("WanDancer", (WAN_MARKER, "patch_embedding_global.")),
    "wan-fun-control": Signature("Wan Fun Control", (WAN_MARKER, "ref_conv.")),
    "wan-id-v2v": Signature("ID-V2V", ("vace_patch_embedding.", "img_emb.")),
    "wan-video-as-prompt": Signature("Video-As-Prompt", (WAN_MARKER, "patch_embedding_mot_ref.")),
    "relayvsr": Signature("RelayVSR", (WAN_MARKER, "lq_proj_in.|lq_proj.")),
    "skyreels-v2": Signature("SkyReels V2", (WAN_MARKER, "fps_embedding.")),
    "longcat-video": Signature("LongCat-Video", ("blocks.0.cross_attn.kv_linear.", "blocks.0.ffn.w1.")),
    "lingbot-video": Signature("LingBot-Video", ("patch_embedder.",)),
    "anima": Signature("Anima", ("llm_adapter.",)),
    "cosmos": Signature("Cosmos", ("blocks.0.mlp.layer1.|blocks.block0.",)),
    # Derived from the language models
    "hidream-o1": Signature("HiDream-O1", ("t_embedder1.",)),
    "bagel": Signature("Bagel", ("language_model.model.layers.0.mlp_moe_gen.",)),
    # Other architectures
    "minimax-h3": Signature("MiniMax-H3", ("token_refiner.", "audio_patch_proj.|audio_proj_in.")),
    "minimax-h3-image": Signature("MiniMax-H3-Image", ("token_refiner.", "video_patch_proj.|proj_in.")),
    "pixart": Signature("PixArt", ("t_block.1.|adaln_single.", "x_embedder.proj.|pos_embed.proj.")),
    "sana": Signature("Sana", ("transformer_blocks.0.ff.conv_inverted.",)),
    "ltx-video": Signature("LTX-Video 0.9", ("patchify_proj.", "adaln_single."), "audio_"),
    "cogvideox": Signature("CogVideoX", ("patch_embed.text_proj.",)),
    "mochi": Signature("Mochi", ("t5_yproj.",)),
    "hunyuan-dit": Signature("HunyuanDiT", ("mlp_t5.",)),
    "kandinsky5": Signature("Kandinsky 5", ("visual_transformer_blocks.",)),
    "seedvr2": Signature("SeedVR2", ("vid_in.proj.",)),
    "pid": Signature("PiD", ("lq_proj.latent_proj.",)),
    "pixeldit": Signature("PixelDiT", ("core.pixel_embedder.",)),
    "minit2i": Signature("MiniT2I", ("img_embedder.proj1.",)),
    "iris": Signature("Iris", ("modulation_cores.",)),
}
DEEPSTACK_MARKER = "visual.deepstack_merger_list.|visual.v.deepstack|v.deepstack"
TEXT_ENCODERS = {
    "qwen3.5": Signature("Qwen3.5", ("layers.0.linear_attn.|language_model.layers.0.linear_attn.|blk.0.ssm_",)),
    "qwen3-vl": Signature("Qwen3-VL", (DEEPSTACK_MARKER,)),
    "gemma4": Signature(
        "Gemma 4", ("layers.0.layer_scalar|language_model.layers.0.layer_scalar|blk.0.layer_output_scale",)
    ),
    "gpt-oss": Signature("GPT-OSS", ("layers.0.self_attn.sinks|blk.0.attn_sinks",)),
    "mistral-nemo": Signature(
        "Mistral NeMo",
        ("layers.|blk.",),
        dimensions=(
            Dimension("embed_tokens.weight|token_embd.weight", 0, 131072),
            Dimension("layers.0.mlp.gate_proj.weight|blk.0.ffn_gate.weight", 0, 14336),
            Dimension("layers.0.input_layernorm.weight|blk.0.attn_norm.weight", 0, 5120),
        ),
    ),
    "ling": Signature("Ling-mini", ("thinker.layers.",)),
    "pile-t5": Signature(
        "Pile-T5",
        ("encoder.block.1.layer.0.SelfAttention.relative_attention_bias.",),
        dimensions=(Dimension("shared.weight", 0, 32128),),
    ),
}
VAES = {
    "qwen-image-2.1": Signature(
        "Qwen-Image 2.1",
        ("decoder.middle.|decoder.mid_block.", "decoder.head.0.gamma|decoder.norm_out.gamma"),
        dimensions=(Dimension("conv2.weight|post_quant_conv.weight", 0, 64),),
    ),
    "minimax-h3-image": Signature(
        "MiniMax-H3-Image", ("decoder.register_tokens",), dimensions=(Dimension("decoder.proj_out.weight", 0, 768),)
    ),
    "minimax-h3": Signature("MiniMax-H3", ("decoder.register_tokens|pre_block.attn.zero_k_bias",)),
    "seedvr2": Signature("SeedVR2", ("decoder.up_blocks.0.upsamplers.0.upscale_conv.",)),
    "svd": Signature("Stable Video Diffusion", ("decoder.mid.block_1.mix_factor|decoder.time_conv_out.",)),
    "sd-x4-upscaler": Signature(
        "the SD x4 upscaler",
        ("decoder.up.2.|decoder.up_blocks.2.",),
        "decoder.up.3.|decoder.up_blocks.3.",
        (Dimension("decoder.conv_in.weight", 0, 512), Dimension("decoder.conv_in.weight", 1, 4)),
    ),
    "cogvideox": Signature("CogVideoX", ("decoder.mid_block.resnets.0.norm1.norm_layer.",)),
    "cosmos": Signature("Cosmos", ("decoder.unpatcher3d.",)),
    "hunyuan-video": Signature(
        "HunyuanVideo or HunyuanImage 2.1",
        ("decoder.conv_in.conv.", "decoder.mid.attn_1.|decoder.mid_block.attentions."),
    ),
    "mage-flow": Signature("Mage-Flow", ("student.dconv_encoder.",)),
}
CONTROL_NETS = {"z-image": Signature("Z-Image", ("control_all_x_embedder.",), LUMINA_MARKER)}
# Patterns for the layer names of a LoRA, with underscores in place of dots.
LORA_PATTERNS = {
    "flux3": r"mode_blocks_|single_blocks_\d+_(attn_out|mlp_in)_",
    "qwen-image-2.1": r"img_mlp_(gate_up|proj|out)_",
    "krea2": r"txtfusion_|text_fusion_|blocks_\d+_attn_(wq|to_gate)_",
    "anima": r"llm_adapter_|blocks_\d+_(mlp_layer1|cross_attn_output_proj)_",
    "minimax-h3": r"blocks_\d+_(adaln_proj|attn_qkv_proj)_",
    "hunyuan-video": r"individual_token_refiner_",
}
