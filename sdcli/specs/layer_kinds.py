"""Classifies weights by their canonical names, for the quantization rules that loading and planning share."""

import re

from sdcli.specs.model_part import ModelPart

TRANSFORMER_PROJECTIONS = re.compile(r"_blocks?\.[\d.]+proj_(in|out)\.")  # before and after a UNet's transformers
RESIDUAL_BLOCK_LINEARS = re.compile(r"emb_layers|skip_connection")
# These scale a whole block, so they tolerate neither quantized inputs nor very few bits.
MODULATION = re.compile(r"_mod\.|modulation")


def is_token_projection(part: ModelPart, name: str) -> bool:
    """Return whether the weight `name` is a transformer's linear layer that is applied to every token."""
    is_in_block = re.match(part.config.block_pattern, name) or TRANSFORMER_PROJECTIONS.search(name)
    return bool(is_in_block) and not RESIDUAL_BLOCK_LINEARS.search(name)
