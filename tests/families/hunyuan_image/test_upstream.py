"""Tests against the upstream implementation, whose license does not allow a copy in this repository.

HUNYUAN_IMAGE_3 names a checkout of Tencent-Hunyuan/HunyuanImage-3.0 at 1d011c8, which needs einops. That release has
no distilled model and no forced tokens. Its uses of CUDA, torchvision and transformers 4 are patched here.
"""

import importlib
import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers
from diffusers.image_processor import VaeImageProcessor
from transformers.models.siglip2.image_processing_pil_siglip2 import Siglip2ImageProcessorPil

from dev.compare import compute_psnr
from sdcli.families.hunyuan_image.spec import list_size_buckets
from tests.families.hunyuan_image import files
from tests.families.hunyuan_image.test_images import (
    FLAGS,
    FLAGS_WITHOUT_SIZE,
    MIN_PSNR,
    PROMPT,
    SIZE,
    STAGE_FLAGS,
    generate_image,
)
from tests.input_images import write_test_image

CHECKOUT = os.environ.get("HUNYUAN_IMAGE_3")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="HUNYUAN_IMAGE_3 is not set to a checkout of the upstream code")


class Cache:
    def __init__(self, max_cache_len, **_):
        self.length, self.layers = max_cache_len, {}

    def update(self, keys, values, layer, options):
        new = torch.stack([keys, values])
        cached = self.layers.setdefault(layer, new.new_zeros(*new.shape[:3], self.length, new.shape[-1]))
        return cached.index_copy_(3, options["cache_position"][0], new).unbind()


class Processor(Siglip2ImageProcessorPil):
    def __call__(self, image):
        return super().__call__(image, return_tensors="pt")


@pytest.fixture
def upstream(monkeypatch):
    def convert_to_tensor(image):
        return VaeImageProcessor(do_resize=False).preprocess(image)[0]

    transforms = SimpleNamespace(Compose=lambda _: convert_to_tensor, ToTensor=list, Normalize=slice)
    monkeypatch.syspath_prepend(CHECKOUT)
    with monkeypatch.context() as import_patch:
        import_patch.setitem(sys.modules, "torchvision", SimpleNamespace(transforms=transforms))
        import_patch.setitem(vars(sys.modules["transformers"]), "Siglip2ImageProcessorFast", Processor)
        importlib.import_module("hunyuan_image_3.image_processor")
    module = importlib.import_module("hunyuan_image_3.hunyuan")
    monkeypatch.setattr(module, "HunyuanStaticCache", Cache)
    monkeypatch.setattr(module, "ALL_CACHE_NAMES", ["past_key_values"])
    monkeypatch.setattr(module, "nvtx", SimpleNamespace(range=nullcontext))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "autocast", lambda **_: nullcontext())
    pipeline = sys.modules["hunyuan_image_3.hunyuan_image_3_pipeline"]
    monkeypatch.setattr(
        pipeline, "randn_tensor", lambda shape, generator, **_: torch.randn(shape, generator=generator[0])
    )
    distribution = sys.modules["hunyuan_image_3.autoencoder_kl_3d"].DiagonalGaussianDistribution
    monkeypatch.setattr(distribution, "sample", distribution.mode)
    return module


def build_model(upstream, settings):
    outputs = {"output_attentions": False, "output_hidden_states": False, "use_return_dict": True}
    settings["vit"] |= outputs | {"_attn_implementation": "sdpa"}
    config = upstream.HunyuanImage3Config(**settings, attn_implementation="sdpa")
    config.rope_scaling = {"type": "custom"}
    return upstream.HunyuanImage3ForCausalMM(config).eval().requires_grad_(False)


def load_model(upstream, weights, template, scale):
    model = build_model(upstream, files.build_config_json())
    missing, unexpected = model.load_state_dict(weights, strict=False)
    assert not unexpected and all(name.startswith("vision_model.head.") for name in missing)
    special_tokens = {"bos_token": "<|startoftext|>", "eos_token": "<|endoftext|>", "pad_token": "<pad>"}
    model.load_tokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=files.build_tokenizer(), **special_tokens)
    )
    defaults = {"flow_shift": 3, "diff_infer_steps": 3, "drop_think": False, "max_length": 2000}
    model.generation_config = SimpleNamespace(**defaults, sequence_template=template, diff_guidance_scale=scale)
    return model


def build_messages(model, image, *answers):
    turns = [("system", "text", files.SYSTEM_PROMPT), ("user", "joint_image", model.image_processor.preprocess(image))]
    turns += [("user", "text", PROMPT), *(("assistant", *answer) for answer in answers)]
    return [dict(zip(("role", "type", "content"), turn, strict=True)) for turn in turns]


def compute_logits(model, conversation, task):
    inputs = model.prepare_model_inputs(message_list=conversation, bot_task=task, max_new_tokens=0)
    inputs["past_key_values"] = None
    mask = model._prepare_attention_mask_for_generation(inputs["input_ids"], None, inputs)
    return model(**model.prepare_inputs_for_generation(attention_mask=mask, **inputs)).logits[0, -1]


def test_full_size_tensor_shapes_match_upstream(upstream):
    with torch.device("meta"):
        expected = build_model(upstream, files.build_config_json(*files.FULL_SIZE, 1024)).state_dict()
    actual = files.build_upstream_tensors(*files.FULL_SIZE, files.make_meta_tensors)
    assert {name: tensor.shape for name, tensor in actual.items()} == {
        name: tensor.shape for name, tensor in expected.items() if not name.startswith("vision_model.head.")
    }


def test_size_buckets_match_upstream(upstream):
    expected = sys.modules["hunyuan_image_3.tokenizer_wrapper"].ResolutionGroup(1024).data
    assert list_size_buckets(1024) == tuple((bucket.width, bucket.height) for bucket in expected)


def test_text_to_image_matches_upstream(sdcli, upstream, model_directories, undistilled_weights):
    model = load_model(upstream, undistilled_weights, "pretrain", 5)
    [expected] = model._generate(**model.prepare_model_inputs(PROMPT, "gen_image", image_size=SIZE[::-1], seed=5))
    assert compute_psnr(generate_image(sdcli, model_directories["base"], *FLAGS), expected) > MIN_PSNR


def test_editing_after_the_text_stages_matches_upstream(sdcli, upstream, model_directories, undistilled_weights):
    model, image = load_model(upstream, undistilled_weights, "instruct", 2.5), write_test_image("a.png", 114, 78)
    log = sdcli.expect_success(
        "-m", model_directories["instruct"], *FLAGS, *STAGE_FLAGS, "-r", "a.png", "-o", "out.png"
    ).err.splitlines()
    thought, caption = ([line for line in log if f"{name}: " in line][-1][-5:] for name in ("think", "recaption"))
    assert model.tokenizer.decode(compute_logits(model, build_messages(model, image), "think").argmax()) == thought[0]

    answer = "text", f"<think>{thought}</think><recaption>{caption}</recaption>"
    conversation = build_messages(
        model, image, answer, ("gen_image", model.image_processor.build_image_info(SIZE[::-1]))
    )
    [expected] = model._generate(**model.prepare_model_inputs(mode="gen_image", message_list=conversation, seed=5))
    assert compute_psnr("out.png", expected) > MIN_PSNR


def test_ratio_stage_matches_upstream(sdcli, upstream, model_directories, undistilled_weights):
    model, image = load_model(upstream, undistilled_weights, "instruct", 2.5), write_test_image("a.png", 114, 78)
    ratio_logits = compute_logits(model, build_messages(model, image), "img_ratio")[
        model.tokenizer.ratio_token_offset :
    ][:33]
    size = model.image_processor.reso_group[int(ratio_logits.argmax())]
    flags = (*FLAGS_WITHOUT_SIZE, "--steps", 1, "-r", "a.png", "--model-args", "hunyuan_stages=ratio", "--json")
    assert f"ratio: {size.width}x{size.height}" in sdcli.expect_success("-m", model_directories["instruct"], *flags).err
