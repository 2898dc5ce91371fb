"""The flags for LoRAs and embeddings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from sdcli.options.flag import Flag, parse_path
from sdcli.options.scopes import (
    GENERATION,
    WEIGHTS,
    Capability,
    FlagScope,
    require_capability,
)


@dataclass(frozen=True)
class AdapterOptions:
    """LoRAs and embeddings"""

    SCOPE: ClassVar[FlagScope] = WEIGHTS

    lora_model_dir: Annotated[str, Flag("--lora-model-dir", "The search directory for <lora:NAME:WEIGHT>.", "DIR")] = (
        "."
    )
    embd_dir: Annotated[
        Path | None,
        Flag(
            "--embd-dir",
            "The directory of embeddings that a prompt can name.",
            "DIR",
            parse_path,
            scope=require_capability(Capability.EMBEDDINGS),
        ),
    ] = None
    lora_partial: Annotated[
        bool, Flag("--lora-partial", "Apply a LoRA's matching layers, and ignore the others.", label="Partial LoRAs")
    ] = False
    lora_apply_mode: Annotated[
        str,
        Flag(
            "--lora-apply-mode",
            "Merge LoRAs into unquantized weights on load, or apply them in each forward pass.",
            choices=("auto", "merge", "forward", "immediately", "at_runtime"),
            label="LoRA mode",
            scope=GENERATION,
        ),
    ] = "auto"

    @property
    def may_merge_loras(self) -> bool:
        """Current sd-cli versions use `forward` for `at_runtime`, and `merge` for `immediately`."""
        return self.lora_apply_mode not in ("forward", "at_runtime")
