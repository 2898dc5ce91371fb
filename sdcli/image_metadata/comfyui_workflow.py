"""Converts a ComfyUI editor workflow to the API graph that the editor would submit."""

from collections.abc import Iterator
from typing import Any

from sdcli.image_metadata.comfyui import MAX_NODES
from sdcli.image_metadata.payloads import Record

MUTED_MODE, BYPASSED_MODE = 2, 4
SUBGRAPH_INPUT_ID, SUBGRAPH_OUTPUT_ID = -10, -20
MAX_SUBGRAPH_DEPTH = 8
MAX_ITEMS = 100_000  # nodes, inputs and links, counted once for each instance of a subgraph
WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
SEED_CONTROL_VALUES = ("fixed", "increment", "decrement", "randomize")  # of the widget that follows a seed
_WIDGETS_BY_TYPES = {
    "KSampler": "seed steps cfg sampler_name scheduler denoise",
    "KSamplerAdvanced": "add_noise noise_seed steps cfg sampler_name scheduler start_at_step end_at_step",
    "SamplerCustom": "add_noise noise_seed cfg",
    "KSamplerSelect": "sampler_name",
    "RandomNoise": "noise_seed",
    "BasicScheduler": "scheduler steps denoise",
    "CFGGuider": "cfg",
    "CheckpointLoaderSimple": "ckpt_name",
    "UNETLoader UnetLoaderGGUF": "unet_name",
    "VAELoader": "vae_name",
    "ControlNetLoader": "control_net_name",
    "CLIPLoader CLIPLoaderGGUF": "clip_name type",
    "DualCLIPLoader DualCLIPLoaderGGUF": "clip_name1 clip_name2 type",
    "TripleCLIPLoader": "clip_name1 clip_name2 clip_name3",
    "LoraLoader LoraLoaderModelOnly": "lora_name strength_model",
    "CLIPTextEncode": "text",
    "CLIPTextEncodeSDXL": "width height crop_w crop_h target_width target_height text_g",
    "CLIPTextEncodeFlux": "clip_l t5xxl guidance",
    "TextEncodeQwenImageEdit TextEncodeQwenImageEditPlus": "prompt",
    "CLIPSetLastLayer": "stop_at_clip_layer",
    "FluxGuidance": "guidance",
    "Flux2Scheduler KarrasScheduler": "steps",
    "ModelSamplingSD3 ModelSamplingAuraFlow": "shift",
    "ModelSamplingFlux": "max_shift base_shift width height",
    "EmptyLatentImage EmptySD3LatentImage EmptyFlux2LatentImage": "width height",
    "EmptyHunyuanLatentVideo WanImageToVideo Wan22ImageToVideoLatent WanVaceToVideo": "width height length",
    "PrimitiveNode PrimitiveInt PrimitiveFloat PrimitiveBoolean PrimitiveString PrimitiveStringMultiline": "value",
    "ComfySwitchNode": "switch",
    "ComfyMathExpression": "expression",
    "StringConcatenate": "string_a string_b delimiter",
    "StringReplace": "string find replace",
    "CreateVideo": "fps",
}
# A workflow stores widget values by position, and often omits their names.
WIDGET_NAMES = {name: widgets.split() for types, widgets in _WIDGETS_BY_TYPES.items() for name in types.split()}


def convert_workflow(workflow: Record) -> Record:
    """Return the API graph, which is empty if the workflow is malformed or exceeds a limit."""
    try:
        converter = WorkflowConverter(workflow)
        converter.add_graph(workflow, prefix="", graph_inputs={})
    except (ValueError, TypeError, LookupError, AttributeError):
        return {}
    return converter.api_graph


class WorkflowConverter:
    """Each output of a bypassed node, subgraph instance or GetNode becomes a Reroute node with the ID `ID/OUTPUT`."""

    def __init__(self, workflow: Record) -> None:
        self.subgraphs = {
            subgraph["id"]: subgraph for subgraph in (workflow.get("definitions") or {}).get("subgraphs") or ()
        }
        self.api_graph: Record = {}
        self.item_count = 0

    def add_graph(self, graph: Record, prefix: str, graph_inputs: dict[int, Any]) -> dict[int, Any]:
        """Add the nodes of the root graph or of one subgraph instance, and return its outputs by index."""
        nodes = {node["id"]: node for node in graph["nodes"] if node.get("mode") != MUTED_MODE}
        links = list(_iterate_links(graph))
        self._check_limits(prefix, len(links) + sum(1 + len(node.get("inputs") or ()) for node in nodes.values()))
        sources: dict[Any, Any] = {}
        for link_id, origin_id, origin_index, _, _ in links:
            if origin_id == SUBGRAPH_INPUT_ID:
                sources[link_id] = graph_inputs.get(origin_index)
            elif origin_id in nodes:
                is_virtual = self._is_virtual(nodes[origin_id])
                node_id = f"{prefix}{origin_id}"
                sources[link_id] = [f"{node_id}/{origin_index}", 0] if is_virtual else [node_id, origin_index]
        variables = {
            node["widgets_values"][0]: sources.get(node["inputs"][0].get("link"))
            for node in nodes.values()
            if node["type"] == "SetNode"
        }
        for node_id, node in nodes.items():
            linked_inputs = {slot["name"]: sources.get(slot.get("link")) for slot in node.get("inputs") or ()}
            inputs = self._read_widgets(node) | {
                name: value for name, value in linked_inputs.items() if value is not None
            }
            if not self._is_virtual(node):
                self.api_graph[f"{prefix}{node_id}"] = {
                    "class_type": node["type"],
                    "inputs": {str(name): value for name, value in inputs.items()},
                }
                continue
            for index, value in self._resolve_virtual_outputs(node, inputs, variables, prefix).items():
                self.api_graph[f"{prefix}{node_id}/{index}"] = {"class_type": "Reroute", "inputs": {"value": value}}
        return {index: sources.get(link_id) for link_id, _, _, target, index in links if target == SUBGRAPH_OUTPUT_ID}

    def _check_limits(self, prefix: str, item_count: int) -> None:
        self.item_count += item_count
        if self.item_count > MAX_ITEMS or len(self.api_graph) > MAX_NODES or prefix.count(":") > MAX_SUBGRAPH_DEPTH:
            raise ValueError("the workflow exceeds MAX_ITEMS, MAX_NODES or MAX_SUBGRAPH_DEPTH")

    def _is_virtual(self, node: Record) -> bool:
        return (
            node.get("mode") == BYPASSED_MODE
            or node["type"] in self.subgraphs
            or node["type"] in ("GetNode", "SetNode")
        )

    def _resolve_virtual_outputs(self, node: Record, inputs: Record, variables: Record, prefix: str) -> dict[int, Any]:
        if node.get("mode") == BYPASSED_MODE:
            return _match_bypassed_outputs(node, inputs)
        if node["type"] not in self.subgraphs:
            return {0: variables.get(node["widgets_values"][0])}
        subgraph = self.subgraphs[node["type"]]
        graph_inputs = {index: inputs.get(slot["name"]) for index, slot in enumerate(subgraph["inputs"])}
        return self.add_graph(subgraph, f"{prefix}{node['id']}:", graph_inputs)

    def _read_widgets(self, node: Record) -> Record:
        values = node.get("widgets_values_named") or node.get("widgets_values") or []
        self._check_limits("", len(values))
        if isinstance(values, dict):
            return values
        if subgraph := self.subgraphs.get(node["type"]):
            # An instance stores the values of its own inputs; the other promoted widgets keep theirs in the subgraph.
            proxies = (node.get("properties") or {}).get("proxyWidgets")
            self._check_limits("", len(subgraph["inputs"]))
            widget_names = [slot["name"] for slot in subgraph["inputs"] if slot["type"] in WIDGET_TYPES]
            names = [name if owner == "-1" else None for owner, name in proxies] if proxies else widget_names
            return {name: value for name, value in zip(names, values, strict=False) if name}
        names = WIDGET_NAMES.get(node["type"]) or [
            slot["name"] for slot in node.get("inputs") or () if "widget" in slot
        ]
        values = [
            value
            for previous, value in zip([None, *values], values, strict=False)
            if not (isinstance(previous, int) and value in SEED_CONTROL_VALUES)
        ]
        return dict(zip(names, values, strict=False))


def _iterate_links(graph: Record) -> Iterator[tuple[Any, ...]]:
    """Yield each link's ID, origin node, origin output index, target node and target input index."""
    keys = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
    for link in filter(None, graph.get("links") or ()):
        yield tuple(link[key] for key in keys) if isinstance(link, dict) else tuple(link[: len(keys)])


def _match_bypassed_outputs(node: Record, inputs: Record) -> dict[int, Any]:
    """Return the input that a bypassed `node` forwards to each output: one of its type, preferably at its index."""
    slots = node.get("inputs") or []
    first_names = {slot["type"]: slot["name"] for slot in reversed(slots)}
    outputs = {}
    for index, output in enumerate(node.get("outputs") or ()):
        is_aligned = index < len(slots) and slots[index]["type"] == output["type"]
        outputs[index] = inputs.get(slots[index]["name"] if is_aligned else first_names.get(output["type"], ""))
    return outputs
