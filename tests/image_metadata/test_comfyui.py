"""ComfyUI graphs: routed and computed values, editor workflows, and the replay command."""

import json
import math
import shlex

import pytest

from sdcli.image_metadata import comfyui
from sdcli.image_metadata.generator_formats import parse_generation_texts
from sdcli.image_metadata.replay import build_replay_settings
from tests.image_metadata.test_reading import build_node


def build_graph(**sampler_inputs):
    links = {"model": ["model", 0], "positive": ["text", 0], "negative": ["zero", 0], "latent_image": ["latent", 0]}
    settings = {"seed": 7, "steps": 20, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
    return {
        "save": build_node("SaveImage", images=["decode", 0]),
        "decode": build_node("VAEDecode", samples=["sampler", 0], vae=["vae", 0]),
        "sampler": build_node("KSampler", **links | settings | sampler_inputs),
        "model": build_node("UNETLoader", unet_name="models\\dit.safetensors"),
        "vae": build_node("VAELoader", vae_name="ae.safetensors"),
        "clip": build_node(
            "DualCLIPLoader", clip_name1="t5xxl.safetensors", clip_name2="clip_l.safetensors", type="flux"
        ),
        "text": build_node("CLIPTextEncode", text="a cat", clip=["clip", 0]),
        "zero": build_node("ConditioningZeroOut", conditioning=["text", 0]),
        "latent": build_node("EmptyLatentImage", width=64, height=128),
    }


def trace_prompt(source):
    graph = build_graph() | {
        "text": build_node("CLIPTextEncode", text=["75:1", 0]),
        "75:1": source,
        "75:2": build_node("PrimitiveStringMultiline", value="a cat"),
        "75:3": build_node("PrimitiveBoolean", value=True),
        "75:4": build_node("TextGenerate", prompt="describe a cat"),
    }
    return comfyui.parse_api_graph(graph).prompt


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (build_node("ComfySwitchNode", switch=["75:3", 0], on_true=["75:2", 0], on_false="a dog"), "a cat"),
        (build_node("ComfySwitchNode", switch=False, on_true=["75:4", 0], on_false=["75:2", 0]), "a cat"),
        (build_node("ImpactConditionalBranch", cond=False, tt_value="a dog", ff_value=["75:2", 0]), "a cat"),
        (build_node("ImpactSwitch", select=2, input1="a dog", input2=["75:2", 0]), "a cat"),
        (build_node("Any Switch (rgthree)", any_03="a dog", any_02=["75:2", 0]), "a cat"),
        (
            build_node(
                "BranchNode",
                branch="y",
                branch_names={"__value__": ["x", "y"]},
                **{"autogrow.branch0": "a dog", "autogrow.branch1": ["75:2", 0]},
            ),
            "a cat",
        ),
        (build_node("Reroute", **{"": ["75:2", 0]}), "a cat"),
        (build_node("PreviewAny", source=["75:2", 0]), "a cat"),
        (build_node("StringConcatenate", string_a=["75:2", 0], string_b="s", delimiter=""), "a cats"),
        (build_node("Text Concatenate", text_a=["75:2", 0], text_b="", text_c="b", delimiter=", "), "a cat, b"),
        (build_node("StringReplace", string="photo of {x}", find="{x}", replace=["75:2", 0]), "photo of a cat"),
        (build_node("StringFormat", f_string="{{{a}}}", **{"values.a": ["75:2", 0]}), "{a cat}"),
        (build_node("StringSubstring", string=["75:2", 0], start=2, end=5), "cat"),
        (build_node("CaseConverter", string=["75:2", 0], mode="UPPERCASE"), "A CAT"),
        (build_node("JsonExtractString", json_string='{"k": "a cat"}', key="k"), "a cat"),
        (build_node("StringFormat", f_string="{a.__class__}", **{"values.a": "x"}), None),
        (build_node("RegexReplace", string="a dog", regex_pattern="dog", replace="cat"), None),
        (build_node("StringConcatenate", string_a="photo of", string_b=["75:4", 0], delimiter=" "), None),
        (build_node("ComfySwitchNode", switch=["75:4", 0], on_true="a cat", on_false="a dog"), None),
        (build_node("ComfySwitchNode", switch=["75:1", 0], on_true=["75:1", 0]), None),
        (build_node("Reroute", value=["75:1", 0]), None),
    ],
)
def test_prompt_is_traced_through_routing_and_string_nodes(source, expected):
    assert trace_prompt(source) == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("max(16, floor(a / 16) * 16)", 96),
        ("a & ~7 if a > 8 else 8", 96),
        ("9 ** 9 ** 9", None),
        ("a / 0", None),
        ("'x' * a", None),
        ("open(a)", None),
        ("a.real", None),
    ],
)
def test_math_expression_evaluates_only_supported_syntax(expression, expected):
    graph = build_graph(steps=["math", 1]) | {
        "math": build_node("ComfyMathExpression", expression=expression, **{"values.a": ["int", 0]}),
        "int": build_node("PrimitiveInt", value=100),
    }
    assert comfyui.parse_api_graph(graph).steps == expected


def test_partly_traced_prompts_are_reported():
    graph = build_graph(positive=["both", 0], negative=["generated", 0]) | {
        "both": build_node("ConditioningCombine", conditioning_1=["text", 0], conditioning_2=["generated", 0]),
        "generated": build_node("CLIPTextEncode", text=["language model", 0]),
        "language model": build_node("TextGenerate", prompt="describe a cat"),
    }
    settings = build_replay_settings(comfyui.parse_api_graph(graph))
    assert (settings.flags["--prompt"], settings.dropped) == ("a cat", ["untraced prompt", "untraced negative prompt"])


def test_resolution_selector_computes_size():
    generation = comfyui.parse_api_graph(
        build_graph()
        | {
            "latent": build_node("EmptyLatentImage", width=["size", 0], height=["size", 1]),
            "size": build_node("ResolutionSelector", aspect_ratio="16:9 (Widescreen)", megapixels=1.0, multiple=32),
        }
    )
    assert (generation.width, generation.height) == (1376, 768)


@pytest.mark.parametrize(
    ("enabled", "prompt", "steps"), [(True, "a cat <lora:turbo:0.5>", "4"), (False, "a dog", "20")]
)
def test_switches_select_models_conditioning_and_numbers(enabled, prompt, steps):
    def build_switch(on_true, on_false):
        return build_node("ComfySwitchNode", switch=["enabled", 0], on_true=on_true, on_false=on_false)

    graph = build_graph(model=["s1", 0], positive=["s2", 0], steps=["s3", 0]) | {
        "enabled": build_node("PrimitiveBoolean", value=enabled),
        "lora": build_node(
            "LoraLoaderModelOnly", model=["model", 0], lora_name="turbo.safetensors", strength_model=0.5
        ),
        "dog": build_node("CLIPTextEncode", text="a dog"),
        "s1": build_switch(["lora", 0], ["model", 0]),
        "s2": build_switch(["text", 0], ["dog", 0]),
        "s3": build_switch(4, 20),
    }
    settings = build_replay_settings(comfyui.parse_api_graph(graph))
    assert (settings.flags["--prompt"], settings.flags["--steps"]) == (prompt, steps)
    assert ("--diffusion-model", "dit.safetensors") in settings.files


def test_replay_keeps_guidance_loras_shift_clip_skip_and_files():
    power_loras = {
        "lora_1": {"on": False, "lora": "off.safetensors", "strength": 1},
        "lora_2": {"on": True, "lora": "/home/user/b.safetensors", "strength": -0.25},
    }
    graph = build_graph(model=["shift", 0], positive=["guidance", 0]) | {
        "guidance": build_node("FluxGuidance", conditioning=["text", 0], guidance=2.5),
        "text": build_node("CLIPTextEncode", text="a cat", clip=["skip", 0]),
        "skip": build_node("CLIPSetLastLayer", clip=["clip", 0], stop_at_clip_layer=-2),
        "shift": build_node(
            "ModelSamplingFlux", model=["b", 0], max_shift=1.15, base_shift=0.5, width=1024, height=1024
        ),
        "b": build_node("Power Lora Loader (rgthree)", model=["a", 0], **power_loras),
        "a": build_node("LoraLoader", model=["model", 0], lora_name="styles\\a.safetensors", strength_model=0.8),
    }
    settings = build_replay_settings(comfyui.parse_api_graph(graph))
    expected = {"--guidance": "2.5", "--flow-shift": "1.15", "--clip-skip": "2"}
    assert settings.flags.items() >= expected.items()
    assert (settings.flags["--prompt"], settings.dropped) == ("a cat <lora:styles/a:0.8> <lora:b:-0.25>", [])
    assert dict(settings.files) == {
        "--diffusion-model": "dit.safetensors",
        "--vae": "ae.safetensors",
        "--t5xxl": "t5xxl.safetensors",
        "--clip_l": "clip_l.safetensors",
    }


@pytest.mark.parametrize(
    ("encoder_type", "flag", "shift"),
    [("chroma", "--t5xxl", math.log(3)), ("wan", "--t5xxl", 3), ("lumina2", "--llm", 3)],
)
def test_flow_shift_and_encoder_flag_follow_the_family(encoder_type, flag, shift):
    graph = build_graph(model=["shift", 0]) | {
        "shift": build_node("ModelSamplingAuraFlow", model=["model", 0], shift=3.0),
        "clip": build_node("CLIPLoader", clip_name="encoder.safetensors", type=encoder_type),
    }
    settings = build_replay_settings(comfyui.parse_api_graph(graph))
    assert float(settings.flags["--flow-shift"]) == pytest.approx(shift, rel=1e-5)
    assert (flag, "encoder.safetensors") in settings.files


def test_two_expert_video_ignores_the_sampler_of_its_start_image():
    graph = build_graph(latent_image=["high", 0], start_at_step=8, cfg=3.0)
    graph |= {
        "save": build_node("VHS_VideoCombine", images=["decode", 0], frame_rate=16.0),
        "high": build_graph(model=["lora", 0], end_at_step=8, cfg=4.0)["sampler"],
        "lora": build_node(
            "LoraLoaderModelOnly", model=["expert", 0], lora_name="fast.safetensors", strength_model=1.0
        ),
        "expert": build_node("UNETLoader", unet_name="high.safetensors"),
        "latent": build_node("WanImageToVideo", width=64, height=64, length=9, start_image=["image", 0]),
        "image": build_node("KSampler", seed=1, steps=1, positive=["text", 0], negative=["text", 0]),
    }
    settings = build_replay_settings(comfyui.parse_api_graph(graph))
    expected = {"--mode": "vid_gen", "--video-frames": "9", "--fps": "16", "--seed": "7"}
    expected |= {"--high-noise-steps": "8", "--steps": "12", "--high-noise-cfg-scale": "4.0", "--cfg-scale": "3.0"}
    assert settings.flags.items() >= expected.items()
    assert (settings.flags["--prompt"], settings.dropped) == ("a cat <lora:|high_noise|fast:1>", [])
    assert {("--diffusion-model", "dit.safetensors"), ("--high-noise-diffusion-model", "high.safetensors")} <= {
        *settings.files
    }


def test_published_graph_replays_with_its_lora_and_guidance(sdcli, shared):
    image = shared / "images/comfyui_flux_depth.png"
    arguments = shlex.split(
        sdcli.expect_success("-M", "metadata", "--metadata-format", "command", "--image", image).out
    )
    flags = dict(zip(arguments[1::2], arguments[2::2], strict=True))
    assert (flags["--guidance"], flags["--diffusion-model"]) == ("10.0", "flux1-dev.safetensors")
    assert flags["--prompt"].endswith(" <lora:flux1-depth-dev-lora:1>")


def build_editor_node(node_id, node_type, values=(), mode=0, **links):
    inputs = [{"name": name, "type": name.upper(), "link": link} for name, link in links.items()]
    return {"id": node_id, "type": node_type, "mode": mode, "inputs": inputs, "widgets_values": list(values)}


def test_editor_workflow_resolves_subgraphs_and_bypassed_nodes():
    subgraph = {
        "id": "uuid",
        "inputs": [{"name": "text", "type": "STRING"}],
        "nodes": [build_editor_node(1, "CLIPTextEncode", ["a dog"], text=1)],
        "links": [
            {"id": 1, "origin_id": -10, "origin_slot": 0, "target_id": 1, "target_slot": 0},
            {"id": 2, "origin_id": 1, "origin_slot": 0, "target_id": -20, "target_slot": 0},
        ],
    }
    bypassed = build_editor_node(3, "LoraLoader", ["off.safetensors", 1, 1], mode=4, model=3)
    workflow = {
        "definitions": {"subgraphs": [subgraph]},
        "nodes": [
            build_editor_node(
                1, "KSampler", [7, "fixed", 4, 2.5, "euler", "karras", 1], model=2, positive=1, negative=4
            ),
            build_editor_node(2, "uuid", ["a cat"]),
            bypassed | {"outputs": [{"type": "MODEL"}]},
            build_editor_node(4, "CheckpointLoaderSimple", ["m.safetensors"]),
            build_editor_node(5, "CLIPTextEncode", ["blur"]),
        ],
        "links": [[1, 2, 0, 1, 1, ""], [2, 3, 0, 1, 0, ""], [3, 4, 0, 3, 0, ""], [4, 5, 0, 1, 2, ""]],
    }
    generation = parse_generation_texts({"workflow": json.dumps(workflow)})
    assert (generation.prompt, generation.negative_prompt, generation.model, generation.other) == (
        "a cat",
        "blur",
        "m.safetensors",
        {},
    )
    assert (generation.seed, generation.steps, generation.cfg_scale, generation.scheduler) == (7, 4, 2.5, "karras")

    subgraph["nodes"] = [build_editor_node(1, "uuid"), build_editor_node(2, "uuid")]
    sampler = build_editor_node(1, "KSampler", [None, 4], positive=None, negative=None)
    sampler["inputs"] = [{"name": name, "link": 1} for name in (0, "positive", "negative")]
    numeric_input_name = {"nodes": [sampler], "links": [[1, 1, 0, 1, 0, ""]]}
    for malformed in (
        workflow,
        numeric_input_name,
        {"nodes": [1]},
        {"nodes": [{"id": []}]},
        {"nodes": [], "links": [[1]]},
    ):
        generation = parse_generation_texts({"workflow": json.dumps(malformed)})
        assert (generation.writer, generation.seed) == ("ComfyUI", None)


def test_long_chains_do_not_overflow_the_stack():
    reroutes = {f"r{index}": build_node("Reroute", value=[f"r{index + 1}", 0]) for index in range(1500)}
    primitives = {f"p{index}": build_node("PrimitiveInt", value=[f"p{index + 1}", 0]) for index in range(1500)}
    graph = build_graph(seed=["r0", 0], steps=["p0", 0]) | reroutes | primitives
    generation = comfyui.parse_api_graph(graph | {"r1500": build_node("PrimitiveInt", value=5)})
    assert (generation.seed, generation.steps) == (5, None)
