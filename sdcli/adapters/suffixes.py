"""Splits an adapter's tensor names into a module and a slot, the tensor's function in that module."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from sdcli.checkpoints.tensors import TensorRef

BUNDLE_PREFIX = "bundle_emb."
# ComfyUI's choice of an attention implementation, which changes no weight.
ATTENTION_CONFIG_SUFFIX = ".comfy_attention.config"


def _build_factor_pattern(names: str, parameter: str) -> str:
    """PEFT may put the adapter's name before `parameter`."""
    return rf"[._]lora(_linear_layer)?[._]({names})(\.\w+)?\.{parameter}"


SUFFIXES = {
    "down": _build_factor_pattern("down|A", "weight") + r"|\.(down\.weight|lora_(down|A))",
    "up": _build_factor_pattern("up|B", "weight") + r"|\.(up\.weight|lora_(up|B))",
    "core": _build_factor_pattern("mid", "weight") + r"|\.lora_mid",
    "down_bias": _build_factor_pattern("down|A", "bias"),
    "up_bias": _build_factor_pattern("up|B", "bias"),
    "embedding_A": r"\.lora_embedding_A(\.\w+)?",
    "embedding_B": r"\.lora_embedding_B(\.\w+)?",
    "alpha": r"\.(alpha|lora_linear)",
    "row_magnitude": r"\.(lora_magnitude_vector(\.\w+){0,2}|magnitude)",
    "diff": r"\.(diff|w_norm)",
    "diff_bias": r"\.(diff_b|b_norm)",
    # The slot is the first component of the suffix.
    "verbatim": r"\.(dora_scale|(hada|lokr)_(w[12](_[ab])?|t[12])|oft_blocks|rescale|(a1|a2|b1|b2|bm)\.weight"
    r"|on_input|diff_m|set_weight|reshape_weight)",
    # Tensors under the model's own names.
    "weight": r"\.(scale|(base_layer\.)?weight)",
    "bias": r"\.(base_layer\.)?bias",
}
SUFFIX = re.compile("(?:" + "|".join(f"(?P<{slot}>{pattern})" for slot, pattern in SUFFIXES.items()) + ")$")
NAMED_ADAPTER = re.compile(r"lora(?:_linear_layer)?[._](?:down|up|mid|A|B)\.(?!default\.)(\w+)\.(?:weight|bias)$")
UNSUPPORTED_ALGORITHMS = {
    "T-LoRA": r"[pq]_layer\.weight|lambda_layer",
    "PEFT's OFT": r"oft_[rR](\.\w+){0,2}",
    "PEFT's BOFT": r"boft_[Rs](\.\w+)?",
    "PEFT's (IA)^3": r"ia3_l(\.\w+)?",
    "AdaLoRA": r"lora_E(\.\w+)?",
    "early LyCORIS OFT": r"oft_diag",
    "LyCORIS's sparse residual": r"bias_(indices|values|size)",
}
UNSUPPORTED_SUFFIXES = {name: re.compile(rf"\.(?:{pattern})$") for name, pattern in UNSUPPORTED_ALGORITHMS.items()}

Slots = dict[str, TensorRef]


class Grouping(NamedTuple):
    modules: dict[str, Slots]
    errors: dict[str, str]  # keyed by the name of a module, or of a tensor whose module is unknown


def group_tensors(tensors: Mapping[str, TensorRef]) -> Grouping:
    """A module that has an error is not among the `modules`."""
    candidates: dict[str, dict[str, dict[str, TensorRef]]] = {}  # by module, slot and suffix
    errors = {}
    for name, ref in tensors.items():
        if name.startswith(BUNDLE_PREFIX) or name.endswith(ATTENTION_CONFIG_SUFFIX):
            continue
        algorithm = next((title for title, suffix in UNSUPPORTED_SUFFIXES.items() if suffix.search(name)), None)
        if algorithm:
            errors[UNSUPPORTED_SUFFIXES[algorithm].sub("", name)] = f"uses {algorithm}, which is not supported"
        elif match := SUFFIX.search(name):
            slots = candidates.setdefault(name[: match.start()], {})
            slots.setdefault(_get_slot(match, ref), {})[match[0]] = ref
        else:
            errors[name] = "is of a kind that is not supported"
    modules = {}
    for module in sorted(candidates.keys() - errors.keys()):
        try:
            modules[module] = _select_suffixes(candidates[module])
        except ValueError as error:
            errors[module] = str(error)
    return Grouping(modules, errors)


def _get_slot(match: re.Match[str], ref: TensorRef) -> str:
    if match[0] == ".scale" and ref.element_count == 1:
        return "multiplier"
    return match[0].split(".")[1] if match.lastgroup == "verbatim" else str(match.lastgroup)


def _select_suffixes(candidates: Mapping[str, Mapping[str, TensorRef]]) -> Slots:
    """Of one module's factors that are stored under several suffixes, keep one set: kohya's, as ComfyUI does."""
    factor_suffixes = [*candidates.get("down", ()), *candidates.get("up", ())]
    adapter_names = {match[1] if (match := NAMED_ADAPTER.search(suffix)) else "" for suffix in factor_suffixes}
    if len(adapter_names) > 1:
        raise ValueError("belongs to two adapters in the file")
    if len(candidates.get("down", ())) != len(candidates.get("up", ())):
        raise ValueError("lacks some of its tensors")

    def get_priority(suffix: str) -> tuple[bool, str]:
        """Equal for the two factors of one naming convention."""
        return not suffix.startswith((".lora_down", ".lora_up")), suffix.replace("down", "up").replace("_A", "_B")

    return {slot: refs[min(refs, key=get_priority)] for slot, refs in candidates.items()}
