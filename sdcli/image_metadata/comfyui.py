"""Reads the settings of a ComfyUI API graph: from the saved output to the first sampler, and on to its inputs."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from sdcli.image_metadata.comfyui_graph import Graph, Link
from sdcli.image_metadata.comfyui_values import MAX_TEXT
from sdcli.image_metadata.generation import Generation, build_generation
from sdcli.image_metadata.payloads import Record

MAX_NODES, MAX_OUTPUT_NODES = 5000, 32
MAX_LISTED_FILES = 256
OUTPUT_NODE_TYPE = re.compile(r"save|videocombine", re.IGNORECASE)
TEXT_INPUTS = ("text", "text_g", "t5xxl", "clip_l", "prompt", "populated_text", "wildcard_text")
NON_TEXT_INPUTS = ("clip", "model", "vae", "image", "pixels", "control_net", "mask", "latent", "samples")
# A sampler upstream of these inputs generated a control or reference image, not the saved output.
GUIDE_INPUTS = (
    *("model", "positive", "negative", "guider", "sigmas", "clip_vision_output"),
    *("start_image", "end_image", "first_frame", "last_frame", "reference_image"),
)

# The input names to follow from a sampler to each group of nodes.
SAMPLER_PATH = ("noise", "guider", "sampler", "sigmas", "scheduler", "options")
MODEL_PATH = ("guider", "model", "lora_stack", "optional_lora_stack")
CONDITIONING_PATH = ("guider", "positive", "cond1", "conditioning", "conditioning_1", "conditioning_to", "clip")
LATENT_PATH = ("latent_image", "latent", "samples", "video_latent")

TEXT_ENCODER_INPUT = re.compile(r"clip_name\d?|text_encoder")
LORA_INPUT = re.compile(r"lora(?:_name)?(_\d+)?")  # stack nodes number their inputs
LORA_WEIGHT_INPUTS = ("strength_model", "lora_model_strength", "model_weight", "lora_wt", "strength")
LATENT_TOKEN_PIXELS, MIN_TOKENS, MAX_TOKENS = 256, 256, 4096  # of the resolution-dependent shift


def parse_api_graph(prompt: Record) -> Generation | None:
    """Return the settings of the API graph `prompt`, or None if it is not one or exceeds MAX_NODES."""
    if len(prompt) > MAX_NODES or not any(isinstance(node, dict) and "class_type" in node for node in prompt.values()):
        return None
    graph = Graph(prompt)
    output, samplers = _find_samplers(graph)
    if not samplers:
        return Generation("ComfyUI")
    sampler, *later_samplers = samplers
    fields = _read_sampling(graph, sampler) | _read_conditioning(graph, sampler) | _read_model(graph, sampler)
    fields |= {name: graph.find_value(sampler, LATENT_PATH, name) for name in ("width", "height", "length")}
    fields |= _read_decoding(graph, output)
    if later_samplers and (low_noise_fields := _read_low_noise_stage(graph, sampler, later_samplers[0], fields)):
        fields |= low_noise_fields
        del later_samplers[0]
    fields["later samplers"] = len(later_samplers) or None
    return build_generation("ComfyUI", fields)


def _find_samplers(graph: Graph) -> tuple[str, list[str]]:
    """Return the output node, and the samplers upstream of it, farthest first: later ones upscale or retouch."""
    samplers = [
        node
        for node, inputs in graph.inputs.items()
        if "Guider" not in graph.types[node]
        and (
            "guider" in inputs
            or ({"positive", "negative"} <= inputs.keys() and {"steps", "sigmas", "cfg"} & inputs.keys())
        )
    ]
    linked_nodes = {
        link.node
        for node, inputs in graph.inputs.items()
        for name in inputs
        if isinstance(link := graph.parse_input(node, name), Link)
    }
    # Some save nodes have a sampler's inputs, as text to embed.
    candidates = sorted(
        graph.types, key=lambda node: (not OUTPUT_NODE_TYPE.search(graph.types[node]), node in linked_nodes)
    )
    sampler_set = {node for node in samplers if not OUTPUT_NODE_TYPE.search(graph.types[node])} or set(samplers)
    for output in islice(candidates, MAX_OUTPUT_NODES):
        if upstream_samplers := [
            node for node in graph.iterate_upstream(output, excluded=GUIDE_INPUTS) if node in sampler_set
        ]:
            return output, upstream_samplers[::-1]
    return (samplers[0], samplers[:1]) if samplers else ("", [])


def _read_sampling(graph: Graph, sampler: str) -> Record:
    def find_setting(*names: str) -> Any:
        return graph.find_value(sampler, SAMPLER_PATH, *names)

    def find_type_name(input_name: str, pattern: str) -> str | None:
        """Return the name in the type of an upstream node, such as KarrasScheduler or SamplerEulerAncestral."""
        types = (graph.types[node] for node in graph.iterate_upstream(sampler, [input_name]) if node != sampler)
        return next((match[1] for node_type in types if (match := re.fullmatch(pattern, node_type))), None)

    cfg_scale, denoise, sigmas = find_setting("cfg", "video_cfg"), find_setting("denoise"), find_setting("sigmas")
    if cfg_scale is None and _find_sampler_input(graph, sampler, "conditioning"):
        cfg_scale = 1
    return {
        "seed": find_setting("seed", "noise_seed"),
        "steps": find_setting("steps"),
        "cfg_scale": cfg_scale,
        "sampler": find_setting("sampler_name") or find_type_name("sampler", r"Sampler(.+)"),
        "scheduler": find_setting("scheduler") or find_type_name("sigmas", r"(?!Basic)(.+)Scheduler"),
        "denoise": None if denoise == 1 else denoise,
        "sigmas": sigmas if isinstance(sigmas, str) else None,
        "eta": find_setting("eta"),
    }


def _find_sampler_input(graph: Graph, sampler: str, *names: str) -> tuple[str, str] | None:
    """Return a node and an input name, since a sampler's inputs may be on its guider."""
    nodes = graph.iterate_upstream(sampler, SAMPLER_PATH)
    return next(((node, name) for node in nodes for name in names if name in graph.inputs[node]), None)


def _read_conditioning(graph: Graph, sampler: str) -> Record:
    positive_input = _find_sampler_input(graph, sampler, "positive", "conditioning", "cond1")
    prompt, is_complete = _trace_prompt(graph, positive_input, "positive")
    negative_input = _find_sampler_input(graph, sampler, "negative")
    negative_prompt, is_negative_complete = _trace_prompt(graph, negative_input, "negative")
    last_layer = graph.find_value(sampler, CONDITIONING_PATH, "stop_at_clip_layer", "clip_skip")
    encoder_inputs = [
        (node, name)
        for node in graph.iterate_upstream(sampler, CONDITIONING_PATH)
        for name in filter(TEXT_ENCODER_INPUT.fullmatch, graph.inputs[node])
    ]
    return {
        "prompt": prompt,
        "negative_prompt": negative_prompt,
        "untraced prompt": not (prompt and is_complete) or None,
        "untraced negative prompt": not is_negative_complete or None,
        "clip_skip": abs(last_layer) if isinstance(last_layer, int) else None,
        "guidance": graph.find_value(sampler, CONDITIONING_PATH, "guidance"),
        "text_encoders": [graph.evaluate_input(*encoder_input) for encoder_input in encoder_inputs[:MAX_LISTED_FILES]],
        "text_encoder_type": graph.evaluate_input(encoder_inputs[0][0], "type") if encoder_inputs else None,
        "controlnet": graph.find_value(sampler, (*CONDITIONING_PATH, "control_net"), "control_net_name"),
    }


def _trace_prompt(graph: Graph, start: tuple[str, str] | None, prompt_type: str) -> tuple[str, bool]:
    """Join the `positive` or `negative` prompts upstream of an input, and report whether all of them are known."""
    is_complete = True
    texts, pending, visited, remaining_length = [], [start] if start else [], set(), MAX_TEXT
    while pending and remaining_length > 0:
        link = graph.resolve_input(*pending.pop())
        if not isinstance(link, Link) or "ZeroOut" in graph.types[link.node]:
            continue
        if graph.is_switch(link.node):  # its state was computed at run time
            is_complete = False
            continue
        # A node with both conditionings has them as its first two outputs.
        node, output_prompt_type = link.node, {0: "positive", 1: "negative"}.get(link.output_index, prompt_type)
        if (node, output_prompt_type) in visited:
            continue
        visited.add((node, output_prompt_type))
        inputs = graph.inputs[node]
        if {"positive", "negative"} <= inputs.keys():
            # An all-in-one loader takes both prompts as text; other nodes pass conditionings through.
            if "ckpt_name" not in inputs and not isinstance(inputs[prompt_type], str):
                pending.append((node, output_prompt_type))
                continue
            name = prompt_type
        elif output_prompt_type == "negative" and "negative_prompt" in inputs:
            name = "negative_prompt"
        elif not (name := next((name for name in TEXT_INPUTS if name in inputs), "")):
            pending += [(node, name) for name in reversed(inputs) if name not in NON_TEXT_INPUTS]
            continue
        if isinstance(text := graph.evaluate_input(node, name), str):
            texts.append(text[:remaining_length].strip())
            remaining_length -= len(text)
        else:
            is_complete = False
    return "\n".join(dict.fromkeys(filter(None, texts))), is_complete


def _read_model(graph: Graph, sampler: str) -> Record:
    nodes = list(graph.iterate_upstream(sampler, MODEL_PATH))
    loras = list(islice((lora for node in reversed(nodes) for lora in _iterate_loras(graph, node)), MAX_LISTED_FILES))
    diffusion_model = graph.find_value(sampler, MODEL_PATH, "unet_name")
    return {
        "model": diffusion_model or graph.find_value(sampler, MODEL_PATH, "ckpt_name"),
        "unet_name": diffusion_model,
        "loras": [name for name, _ in loras],
        "lora_weights": [weight for _, weight in loras],
        "shift": next(filter(None, (_read_shift(graph, node) for node in nodes)), None),
    }


def _iterate_loras(graph: Graph, node: str) -> Iterator[tuple[str, Any]]:
    """Yield the file name and weight of each enabled LoRA of a loader or stack node."""
    for match in filter(None, map(LORA_INPUT.fullmatch, graph.inputs[node])):
        if isinstance(entry := graph.inputs[node][match[0]], dict):  # rgthree's Power Lora Loader
            name, weight, is_enabled = entry.get("lora"), entry.get("strength"), entry.get("on")
        else:
            name, suffix = graph.evaluate_input(node, match[0]), match[1] or ""
            weight_inputs = (
                input_name + suffix for input_name in LORA_WEIGHT_INPUTS if input_name + suffix in graph.inputs[node]
            )
            weight = next((graph.evaluate_input(node, input_name) for input_name in weight_inputs), 1)
            is_enabled = graph.evaluate_input(node, f"switch{suffix}") != "Off"
        if is_enabled and isinstance(name, str) and name not in ("", "None") and weight != 0:
            yield name, weight


def _read_shift(graph: Graph, node: str) -> Any:
    """Return the factor by which a model sampling node shifts a flow schedule."""
    if not graph.types[node].startswith("ModelSampling"):
        return None
    values = [graph.evaluate_input(node, name) for name in ("base_shift", "max_shift", "width", "height")]
    if not all(isinstance(value, int | float) and abs(value) < 1e6 for value in values):
        return graph.evaluate_input(node, "shift")
    base_shift, max_shift, width, height = values
    position = (width * height / LATENT_TOKEN_PIXELS - MIN_TOKENS) / (MAX_TOKENS - MIN_TOKENS)
    return math.exp(min(base_shift + position * (max_shift - base_shift), 100))


def _read_decoding(graph: Graph, output: str) -> Record:
    nodes = list(graph.iterate_upstream(output))
    decoder = next((node for node in nodes if {"samples", "vae"} <= graph.inputs[node].keys()), None)
    frame_rates = (graph.evaluate_input(node, name) for node in nodes for name in ("fps", "frame_rate"))
    return {
        "vae": decoder and graph.find_value(decoder, ["vae"], "vae_name"),
        "fps": next(filter(None, frame_rates), None),
    }


def _read_low_noise_stage(graph: Graph, first: str, second: str, first_fields: Record) -> Record:
    """Read a video model's second expert, which continues the first one's schedule. Empty for any other sampler."""
    split_step, step_count = graph.evaluate_input(first, "end_at_step"), first_fields["steps"]
    model_fields = _read_model(graph, second)
    if not (
        first_fields["length"]
        and isinstance(split_step, int)
        and isinstance(step_count, int)
        and 0 < split_step < step_count
        and split_step == graph.evaluate_input(second, "start_at_step")
        and first_fields["unet_name"]
        and model_fields["unet_name"] not in (None, first_fields["unet_name"])
    ):
        return {}
    sampling_fields = _read_sampling(graph, second)
    high_noise_names = ("unet_name", "loras", "lora_weights", "cfg_scale", "sampler")
    return (
        {f"high_noise_{name}": first_fields[name] for name in high_noise_names}
        | {"high_noise_steps": split_step}
        | model_fields
        | {name: sampling_fields[name] for name in ("cfg_scale", "sampler")}
    )
