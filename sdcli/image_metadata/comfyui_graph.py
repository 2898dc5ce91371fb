"""Traverses a ComfyUI API graph, following only the branch that each switch selects."""

import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from sdcli.image_metadata.comfyui_values import MAX_TEXT, NodeInputs, compute_output
from sdcli.image_metadata.payloads import Record

MAX_DEPTH = 48  # of the nodes that compute one value
MAX_TYPE_LENGTH = 200
MAX_INPUTS = 256  # of one node
MAX_EVALUATIONS = 1000  # of one graph; each result has up to MAX_TEXT characters
CONDITION_INPUTS = ("switch", "boolean", "condition", "cond")
BRANCH_INPUTS = (("on_false", "on_true"), ("ff_value", "tt_value"))
INDEX_INPUTS = ("select", "index", "Input")
NUMBERED_INPUT = re.compile(r"\D+(\d{1,3})")


class Link(NamedTuple):
    node: str  # inside a subgraph, a path of IDs such as `75:12`
    output_index: int


class Graph:
    def __init__(self, prompt: Record) -> None:
        self.types = {
            key: str(node.get("class_type"))[:MAX_TYPE_LENGTH] for key, node in prompt.items() if isinstance(node, dict)
        }
        self.inputs: dict[str, Record] = {
            key: dict(islice(inputs.items(), MAX_INPUTS))
            if isinstance(inputs := prompt[key].get("inputs"), dict)
            else {}
            for key in self.types
        }
        self.outputs: dict[tuple[Link, str], Any] = {}
        self.selected_inputs: dict[str, str | None] = {}
        self.resolved_routes: dict[str, Any] = {}
        self.depth = 0

    def resolve_input(self, node: str, name: str) -> Any:
        """Return a literal, or the Link to its source, skipping reroutes and the switches whose state is known."""
        value = self.parse_input(node, name)
        routing_nodes = []
        while isinstance(value, Link) and (selected := self._get_selected_input(value.node)) is not None:
            if value.node in self.resolved_routes:
                value = self.resolved_routes[value.node]
                break
            self.resolved_routes[value.node] = None  # ends a cycle
            routing_nodes.append(value.node)
            value = self.parse_input(value.node, selected)
        self.resolved_routes.update(dict.fromkeys(routing_nodes, value))
        return value

    def evaluate_input(self, node: str, name: str) -> Any:
        """Return an input's string or number, or None if it is absent or was computed at run time."""
        link = self.resolve_input(node, name)
        if not isinstance(link, Link):
            return link[:MAX_TEXT] if isinstance(link, str) else link if isinstance(link, int | float) else None
        if (link, name) not in self.outputs and self.depth < MAX_DEPTH and len(self.outputs) < MAX_EVALUATIONS:
            self.outputs[link, name] = None  # ends a cycle
            inputs = NodeInputs(self.inputs[link.node], lambda input_name: self.evaluate_input(link.node, input_name))
            if not self.is_switch(link.node):
                with self._increase_depth():
                    self.outputs[link, name] = compute_output(self.types[link.node], inputs, link.output_index, name)
        return self.outputs.get((link, name))

    def iterate_upstream(
        self, start: str, included: Collection[str] | None = None, excluded: Collection[str] = ()
    ) -> Iterator[str]:
        """Yield `start` and its ancestors breadth first. `included` and `excluded` are input names."""
        queue, visited = deque([start]), {start}
        while queue:
            yield (node := queue.popleft())
            for name in self.inputs[node]:
                if name in excluded or (included is not None and name not in included):
                    continue
                if isinstance(link := self.resolve_input(node, name), Link) and link.node not in visited:
                    visited.add(link.node)
                    queue.append(link.node)

    def find_value(self, start: str, included: Collection[str], *names: str) -> Any:
        """Return the value of the nearest upstream input that has one of `names`."""
        values = (self.evaluate_input(node, name) for node in self.iterate_upstream(start, included) for name in names)
        return next((value for value in values if value is not None), None)

    def is_switch(self, node: str) -> bool:
        node_type, names = self.types[node].lower(), self.inputs[node].keys()
        return (
            "switch" in node_type
            or "branch_names" in names
            or any(names & set(branch_inputs) for branch_inputs in BRANCH_INPUTS)
        )

    def parse_input(self, node: str, name: str) -> Any:
        match value := self.inputs[node].get(name):
            case [str() | int() as source, int() as output_index]:
                return Link(str(source), output_index) if str(source) in self.inputs else None
            case {"__value__": literal}:  # the editor wraps a list, which would otherwise be a link
                return literal
        return value

    @contextmanager
    def _increase_depth(self) -> Iterator[None]:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def _get_selected_input(self, node: str) -> str | None:
        """Return the input that a switch or reroute forwards; None for other nodes, and if the state is unknown."""
        if node not in self.selected_inputs and self.depth < MAX_DEPTH:
            self.selected_inputs[node] = None  # ends a cycle
            if "reroute" in self.types[node].lower():
                self.selected_inputs[node] = next(iter(self.inputs[node]), None)
            elif self.is_switch(node):
                with self._increase_depth():
                    self.selected_inputs[node] = self._select_branch(node)
        return self.selected_inputs.get(node)

    def _select_branch(self, node: str) -> str | None:
        inputs = self.inputs[node]
        selector_name = next((name for name in (*CONDITION_INPUTS, *INDEX_INPUTS, "branch") if name in inputs), None)
        if selector_name is None:  # forwards the first input that is connected
            return min(filter(NUMBERED_INPUT.fullmatch, inputs), default=None)
        if (selector := self.evaluate_input(node, selector_name)) is None:
            return None
        for branch_inputs in BRANCH_INPUTS:
            if inputs.keys() & set(branch_inputs):
                return branch_inputs[bool(selector)]
        if isinstance(branch_names := self.parse_input(node, "branch_names"), list) and selector in branch_names:
            return f"autogrow.branch{branch_names.index(selector)}"
        matches = filter(None, map(NUMBERED_INPUT.fullmatch, inputs))
        return next(
            (match[0] for match in matches if selector_name in INDEX_INPUTS and int(match[1]) == selector), None
        )
