"""Qwen-Image's default negative prompts. They are model inputs, so their punctuation is exact."""

# ruff: noqa: RUF001

QWEN_IMAGE = " "
QWEN_IMAGE_2512 = (
    "低分辨率，低画质，肢体畸形，手指畸形，画面过饱和，蜡像感，人脸无细节，过度光滑，画面具有AI感。"
    "构图混乱。文字模糊，扭曲。"
)
