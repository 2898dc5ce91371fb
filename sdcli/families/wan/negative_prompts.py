"""Wan's default negative prompts. They are model inputs, so their punctuation is exact."""

# ruff: noqa: RUF001

WAN = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，"
    "手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
WAN21_I2V = f"镜头晃动，{WAN}"
WAN21_FLF2V = f"镜头切换，{WAN21_I2V}"
