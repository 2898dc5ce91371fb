"""Computes the outputs of ComfyUI's primitive, string, logic and math nodes from their inputs."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sdcli.image_metadata.comfyui_expressions import evaluate_expression
from sdcli.image_metadata.payloads import Record, parse_json_object

MAX_TEXT, MAX_CONCATENATED_INPUTS = 100_000, 16
CONCATENATED_INPUT = re.compile(r"(string|text|prompt)_?[a-f1-9]")
VALUE_INPUTS = ("populated_text", "value", "string", "text", "prompt", "int", "float", "number", "seed", "boolean")
# Their output is not any of their inputs. A regular expression from an untrusted file has no bound on its run time.
OPAQUE_NODE_TYPE = re.compile(r"regex|generate(?!d)|gemini|openai|ollama|llm|caption|translat", re.IGNORECASE)
FORMAT_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
CASE_CONVERSIONS = {
    "UPPERCASE": str.upper,
    "lowercase": str.lower,
    "Capitalize": str.capitalize,
    "Title Case": str.title,
}
TRIM_MODES = {"Both": str.strip, "Left": str.lstrip, "Right": str.rstrip}
COMPARISONS: Mapping[str, Callable[[str, str], bool]] = {
    "Equal": str.__eq__,
    "Starts With": str.startswith,
    "Ends With": str.endswith,
}


class NodeInputs(NamedTuple):
    raw: Record
    resolve: Callable[[str], Any]  # an input's value by name, with links evaluated; None if it is unknown

    def get_value(self, name: str) -> Any:
        if (value := self.resolve(name)) is None:
            raise ValueError(f"input {name} has no known value")
        return value

    def get_text(self, name: str) -> str:
        return str(self.get_value(name))


def compute_output(node_type: str, inputs: NodeInputs, output_index: int, target_name: str) -> Any:
    """Return the value that a node passes to an input named `target_name`, or None if the graph does not define it."""
    try:
        if node_type in CORE_NODES:
            value = CORE_NODES[node_type](inputs)[output_index]
        else:
            value = _infer_output(node_type, inputs, target_name)
    except (ValueError, TypeError, LookupError, ArithmeticError):
        return None
    return value[:MAX_TEXT] if isinstance(value, str) else value


def _infer_output(node_type: str, inputs: NodeInputs, target_name: str) -> Any:
    """Return the output of a primitive node or an extension's equivalent, which is recognized by its input names."""
    if OPAQUE_NODE_TYPE.search(node_type):
        return None
    if concatenated_names := sorted(filter(CONCATENATED_INPUT.fullmatch, inputs.raw))[:MAX_CONCATENATED_INPUTS]:
        delimiter = next((inputs.get_text(name) for name in ("delimiter", "separator") if name in inputs.raw), " ")
        return delimiter.join(filter(None, map(inputs.get_text, concatenated_names)))
    names = (name for candidate in (target_name, *VALUE_INPUTS) for name in (candidate, candidate.title()))
    return next((inputs.resolve(name) for name in names if name in inputs.raw), None)


def _concatenate_strings(inputs: NodeInputs) -> tuple[str]:
    delimiter = inputs.get_text("delimiter") if "delimiter" in inputs.raw else ""
    return (inputs.get_text("string_a") + delimiter + inputs.get_text("string_b"),)


def _replace_substring(inputs: NodeInputs) -> tuple[str]:
    text, old, new = map(inputs.get_text, ("string", "find", "replace"))
    return (text.replace(old, new, MAX_TEXT // max(len(new), 1)),)


def _format_string(inputs: NodeInputs) -> tuple[str]:
    """Expand plain fields only: `str.format` would allow attribute access and unbounded padding."""
    template, length = inputs.get_text("f_string"), 0

    def expand_field(field: re.Match[str]) -> str:
        nonlocal length
        text = field[0][0] if field[1] is None else inputs.get_text(f"values.{field[1]}")
        if (length := length + len(text)) > MAX_TEXT:
            raise ValueError(f"f_string expands to more than {MAX_TEXT} characters")
        return text

    return (FORMAT_FIELD.sub(expand_field, template),)


def _get_comparable_texts(inputs: NodeInputs, *names: str) -> list[str]:
    is_case_sensitive = inputs.resolve("case_sensitive") is not False
    return [text if is_case_sensitive else text.lower() for text in map(inputs.get_text, names)]


def _extract_json_string(inputs: NodeInputs) -> tuple[str]:
    value = parse_json_object(inputs.get_text("json_string"))[inputs.get_text("key")]
    return ("" if value is None else str(value),)


def _evaluate_math(inputs: NodeInputs) -> tuple[float, int, bool]:
    result = evaluate_expression(inputs.get_text("expression"), lambda name: inputs.resolve(f"values.{name}"))
    return float(result), int(result), bool(result)


def _convert_number(inputs: NodeInputs) -> tuple[float, int]:
    value = inputs.get_value("value")
    is_integer = isinstance(value, int) or str(value).strip().isdigit()
    return float(value), int(value if is_integer else float(value))


def _select_resolution(inputs: NodeInputs) -> tuple[int, ...]:
    ratio_width, ratio_height = map(int, inputs.get_text("aspect_ratio").split()[0].split(":"))
    multiple = int(inputs.resolve("multiple") or 8)
    unit = math.sqrt(float(inputs.get_value("megapixels")) * 2**20 / (ratio_width * ratio_height))
    return tuple(multiple * round(side * unit / multiple) for side in (ratio_width, ratio_height))


# By class type, a function that returns all of a node's outputs.
CORE_NODES: Mapping[str, Callable[[NodeInputs], tuple[Any, ...]]] = {
    "StringConcatenate": _concatenate_strings,
    "StringReplace": _replace_substring,
    "StringFormat": _format_string,
    "StringSubstring": lambda inputs: (inputs.get_text("string")[inputs.get_value("start") : inputs.get_value("end")],),
    "StringLength": lambda inputs: (len(inputs.get_text("string")),),
    "StringTrim": lambda inputs: (TRIM_MODES[inputs.get_text("mode")](inputs.get_text("string")),),
    "CaseConverter": lambda inputs: (CASE_CONVERSIONS[inputs.get_text("mode")](inputs.get_text("string")),),
    "StringContains": lambda inputs: (str.__contains__(*_get_comparable_texts(inputs, "string", "substring")),),
    "StringCompare": lambda inputs: (
        COMPARISONS[inputs.get_text("mode")](*_get_comparable_texts(inputs, "string_a", "string_b")),
    ),
    "JsonExtractString": _extract_json_string,
    "PreviewAny": lambda inputs: (inputs.get_text("source"),),
    "CustomCombo": lambda inputs: (inputs.resolve("choice"), inputs.resolve("index")),
    "ComfyNotNode": lambda inputs: (not inputs.get_value("value"),),
    "ComfyAndNode": lambda inputs: (all(map(inputs.get_value, inputs.raw)),),
    "ComfyOrNode": lambda inputs: (any(map(inputs.get_value, inputs.raw)),),
    "ComfyMathExpression": _evaluate_math,
    "ComfyNumberConvert": _convert_number,
    "ResolutionSelector": _select_resolution,
}
