"""Maps a trainer's layer name to the rows of one of the model's tensors.

Names pass through the same key maps as a checkpoint's, so an adapter may use any naming convention that a checkpoint
may.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, pairwise, product
from typing import NamedTuple

from sdcli.adapters.unused_layers import is_layer_of, is_unused_layer
from sdcli.checkpoints.keymap import KeyMap, MappedName, Rule
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.clip.config import ClipConfig
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.networks.unet.config import UNetConfig
from sdcli.specs.model_part import ModelPart, NetworkRole
from sdcli.specs.network_config import NetworkConfig, list_layer_indices

WRAPPER_PREFIX = re.compile(r"^(base_model\.model\.)?(lora[._]|lycoris[._])?_*")
# sd-cli reads `te.1.` as the second encoder.
ENCODER_PREFIX = re.compile(
    r"(?:(?P<second>te\.1)|(?:te|text_encoder)(?:[._]?(?P<number>[123]))?)[._]+(?:base_model\.model\.)?"
)
# ComfyUI's prefix for any encoder but CLIP-L and CLIP-G, and sd-cli's own prefixes.
GENERIC_ENCODER_PREFIX = re.compile(r"text_encoders\.(?!clip_[lg]\.)(\w+\.)?transformer\.")
ENCODER_ALIASES = {
    "clip_l": ("clip_l.", "text_encoders.clip_h.transformer.", "conditioner.embedders.0.open_clip."),
    "clip_g": ("clip_g.", "cond_stage_model.1.transformer."),
}
VAE_PREFIX = re.compile(r"vae[._]|first_stage_model\.")
DENOISER_PREFIX = re.compile(r"^(unet|transformer(?!_blocks)|(model[._])?diffusion_model)[._]+(base_model\.model\.)?")
# The attention processors of XLabs and of early diffusers.
PROCESSOR_KEY_MAP = KeyMap(
    (
        Rule(r"\.processor\.(qkv|proj)_lora1$", r".img_attn.\1"),
        Rule(r"\.processor\.(qkv|proj)_lora2$", r".txt_attn.\1"),
        Rule(r"\.processor\.qkv$|\.linear1_qkv$", ".linear1"),
        Rule(r"\.processor\.proj$", ".linear2"),
        Rule(r"\.processor\.", "."),
        Rule(r"self_attn\.to_(q|k|v|out)$", r"self_attn.\1_proj"),
        Rule(r"((attn[12]|attention)\.to_out)$", r"\1.0"),
    )
)
LAYER_INDEX = re.compile(r"(?<![^._])\d+(?![^._])")
MAX_AMBIGUOUS_SEPARATORS = 9


class Location(NamedTuple):
    role: str
    target: MappedName
    piece_count: int  # of the fused tensor, if the name refers to one piece; 0 if it refers to the whole tensor


def _iter_signature_names(config: NetworkConfig, names: Collection[str]) -> Iterator[list[str]]:
    """Yield lists of checkpoint tensor names, each of which selects the key map of one naming convention.

    An adapter's names alone are too few for those key maps to be selected.
    """
    if isinstance(config, UNetConfig):
        signature_names = ["conv_in.weight"]
        for direction, blocks in (("down", config.down_blocks), ("up", config.up_blocks)):
            level = resnet_count = 0
            for layer in (layer for block in blocks for layer in block):
                if layer.kind == direction:
                    level, resnet_count = level + 1, 0
                    continue
                resnet_count += layer.kind == "residual"
                kind = "resnets" if layer.kind == "residual" else "attentions"
                signature_names.append(f"{direction}_blocks.{level}.{kind}.{resnet_count - 1}.weight")
        yield signature_names
    if isinstance(config, VaeConfig):
        yield [f"decoder.up_blocks.{level}.weight" for level in list_layer_indices(names, "decoder.up")]
    if isinstance(config, MMDiTConfig):
        yield [
            f"transformer_blocks.{config.num_double_blocks - 1}.weight",
            *["pos_embed.weight"] * bool(config.pos_embed_size),
        ]
        yield ["joint_blocks.0.weight"]


def _make_piece_count_map(key_map: KeyMap) -> KeyMap:
    """Return a copy of `key_map` whose results have the total number of pieces in `piece`."""
    counts = {rule.replacement: rule.piece + 1 for rule in key_map.rules if rule.piece}
    return KeyMap([replace(rule, piece=counts.get(rule.replacement, 0)) for rule in key_map.rules])


def _join_words(words: Sequence[str], separators: Sequence[str]) -> str:
    return "".join(word + separator for word, separator in zip(words, (*separators, ""), strict=True))


def _iter_separator_choices(words: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield the separators that could go between `words`: first with each number as an index, then as in `linear_1`."""
    for is_index in (True, False):
        choices = [
            "." if word.isdigit() or (is_index and next_word.isdigit()) else "_." for word, next_word in pairwise(words)
        ]
        if choices.count("_.") <= MAX_AMBIGUOUS_SEPARATORS:
            yield from product(*choices)


class NetworkLocator:
    """Locates adapter modules in the network of `part`, under each naming convention that it supports."""

    def __init__(self, part: ModelPart, modules: Collection[str]) -> None:
        self.part, self.modules = part, modules
        # Keyed by the flattened name with its indices set to 0, and the suffix.
        self.separators: dict[tuple[str, str], Sequence[str] | None] = {}

    @cached_property
    def key_maps(self) -> list[tuple[KeyMap, KeyMap]]:
        source_names = [ref.name for tensor in self.part.tensors.values() for ref in tensor.pieces]
        adapter_names = [DENOISER_PREFIX.sub("", WRAPPER_PREFIX.sub("", module)) + ".weight" for module in self.modules]
        signature_names = (
            self.part.tensors,
            *_iter_signature_names(self.part.config, self.part.tensors),
            source_names,
            adapter_names,
        )
        rules = dict.fromkeys(tuple(self.part.role.config_class.get_key_map(names).rules) for names in signature_names)
        return [(key_map, _make_piece_count_map(key_map)) for key_map in map(KeyMap, rules)]

    @cached_property
    def name_patterns(self) -> set[str]:
        return {LAYER_INDEX.sub("0", name) for name in self.part.tensors}

    def locate_module(self, module: str, parameter: str) -> Location | None:
        """`module` may separate its components with dots, underscores or both."""
        # ComfyUI names a parameter that is not a module's weight in full, in place of the module name.
        suffixes = (".weight", "") if parameter == "weight" else (f".{parameter}",)
        locations = (self._find_tensor(PROCESSOR_KEY_MAP.map_name(module).name + suffix) for suffix in suffixes)
        restored_locations = (
            self._find_tensor(self._restore_dots(module.replace(".", "_"), suffix) + suffix) for suffix in suffixes
        )
        return next(filter(None, chain(locations, restored_locations)), None)

    def _find_tensor(self, name: str) -> Location | None:
        for key_map, piece_count_map in self.key_maps:
            if (target := key_map.map_name(name)).name in self.part.tensors:
                return Location(self.part.role.name, target, piece_count_map.map_name(name).piece)
        return None

    def _restore_dots(self, module: str, suffix: str) -> str:
        """Return `module` with the dots that kohya replaced with underscores, if it then names a layer."""
        words, pattern = module.split("_"), (LAYER_INDEX.sub("0", module), suffix)
        if pattern not in self.separators:
            candidates = _iter_separator_choices(words)
            matches = (
                separators
                for separators in candidates
                if self._has_layer_pattern(_join_words(words, separators) + suffix)
            )
            self.separators[pattern] = next(matches, None)
        separators = self.separators[pattern]
        return module if separators is None else _join_words(words, separators)

    def _has_layer_pattern(self, name: str) -> bool:
        targets = (key_map.map_name(name) for key_map, _ in self.key_maps)
        return any(LAYER_INDEX.sub("0", target.name) in self.name_patterns for target in targets)


class LayerLocator:
    """Locates the `modules` of one adapter in `parts`. A module without a prefix belongs to `denoiser`.

    `omitted_roles` are the family's optional networks that this model runs without.
    """

    def __init__(
        self,
        parts: Mapping[str, ModelPart],
        denoiser: str,
        modules: Collection[str],
        omitted_roles: Collection[NetworkRole] = (),
    ) -> None:
        self.denoiser = parts[denoiser].role
        self.networks = {
            name: NetworkLocator(part, modules if name == denoiser else ()) for name, part in parts.items()
        }
        roles = (*(part.role for part in parts.values()), *omitted_roles)
        self.encoders = [role for role in roles if role.component == "te"]

    def locate_module(self, module: str, parameter: str) -> Location | None:
        owners = ((self.networks.get(role.name), name) for role, name in self._list_owners(module))
        return next(filter(None, (network.locate_module(name, parameter) for network, name in owners if network)), None)

    def is_unused(self, module: str) -> bool:
        """Return whether `module` is absent from the model because the model never runs it."""
        if self.locate_module(module, "weight"):
            return False
        # Roles that share a file discard each other's tensors, so all those of one file must agree.
        is_unused_by_file: dict[str, bool] = {}
        owners = list(self._list_owners(module))
        encoder_count = sum(role in self.encoders for role, _ in owners)
        for role, name in owners:
            if role.name in self.networks:
                part = self.networks[role.name].part
                file_key = self.denoiser.subdirectory if self._shares_denoiser_file(role) else role.subdirectory
                is_unused_by_file[file_key] = is_unused_by_file.get(file_key, True) and is_unused_layer(part, name)
            elif encoder_count == 1 or is_layer_of(role, name):
                return True
        return any(is_unused_by_file.values())

    def _shares_denoiser_file(self, role: NetworkRole) -> bool:
        """Return whether `role` and the denoiser are parts of one upstream network, and so share a namespace."""
        return not set(role.prefixes).isdisjoint(self.denoiser.prefixes)

    def _list_owners(self, module: str) -> Iterator[tuple[NetworkRole, str]]:
        """Yield each role that `module` may belong to, with its name in that role's network."""
        module = WRAPPER_PREFIX.sub("", module)
        if match := VAE_PREFIX.match(module):
            if "vae" in self.networks:
                yield self.networks["vae"].part.role, module[match.end() :]
            return
        for role in self.encoders:
            if (name := self._strip_encoder_prefix(role, module)) is not None:
                yield role, name
        if not ENCODER_PREFIX.match(module):
            yield self.denoiser, DENOISER_PREFIX.sub("", module)

    def _strip_encoder_prefix(self, role: NetworkRole, module: str) -> str | None:
        is_clip = role.config_class is ClipConfig
        if match := ENCODER_PREFIX.match(module):
            # Only the CLIPs have names in common, and trainers disagree on the number of T5.
            clip_roles = [encoder for encoder in self.encoders if encoder.config_class is ClipConfig]
            encoder_number = "2" if match["second"] else match["number"] or "1"
            is_only_clip_encoder = clip_roles == [role] and not match["number"]
            is_numbered_role = role.subdirectory == f"text_encoder_{encoder_number}".removesuffix("_1")
            return module[match.end() :] if not is_clip or is_only_clip_encoder or is_numbered_role else None
        if self._shares_denoiser_file(role):
            return DENOISER_PREFIX.sub("", module)
        if prefix := next(filter(module.startswith, (*role.prefixes, *ENCODER_ALIASES.get(role.name, ()))), None):
            return module.removeprefix(prefix)
        return module[match.end() :] if not is_clip and (match := GENERIC_ENCODER_PREFIX.match(module)) else None
