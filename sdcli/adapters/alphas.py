"""The scale of layers without an `alpha` tensor, from the file's header or PEFT's `adapter_config.json`."""

import json
import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sdcli.checkpoints.files import read_json
from sdcli.checkpoints.tensors import Checkpoint, Settings
from sdcli.checkpoints.weight_delta import WeightDelta
from sdcli.errors import ModelLoadError
from sdcli.image_metadata.payloads import parse_json_object

log = logging.getLogger(__name__)

PEFT_CONFIG_NAME, PEFT_STEM, PEFT_PREFIX = "adapter_config.json", "adapter_model", "base_model.model."
PEFT_WEIGHT_NAMES = (f"{PEFT_STEM}.safetensors", f"{PEFT_STEM}.bin")
# Values of `init_lora_weights` that subtract the initial adapter from the base model.
RESIDUAL_INITIALIZATIONS = ("pissa", "olora", "corda", "lora_ga")
DENOISER_COMPONENTS = ("transformer", "unet")
KOHYA_PREFIXES = ("lora_unet_", "lora_te")
# A pattern comes from a downloaded file, so its backtracking is bounded: no repeated group, and few choices.
REPEATED_GROUP = re.compile(r"\)[*+{]")
SCALE_KEYS = ("lora_alpha", "alpha", "alpha_pattern", "r", "rank_pattern", "use_rslora")
MAX_REPEATS, MAX_OPTIONAL_PARTS = 3, 8


def find_peft_config(lora_path: Path) -> Path | None:
    """Return the configuration that is read with a LoRA. Beside `adapter_model.*`, it belongs to that file alone."""
    path = lora_path.with_name(PEFT_CONFIG_NAME)
    has_other_owner = not lora_path.name.startswith(PEFT_STEM) and any(
        lora_path.with_name(name).is_file() for name in PEFT_WEIGHT_NAMES
    )
    return path if not has_other_owner and path.is_file() else None


def _parse_number(value: object, label: str) -> float:
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if 0 <= float(value) < math.inf:
                return float(value)
    raise ModelLoadError(f"{label} is {str(value)[:40]!r}; set it to a number that is at least 0")


def _compile_pattern(pattern: str, label: str) -> re.Pattern[str]:
    """PEFT matches a key, as a regular expression, against the last components of a module's name."""
    is_bounded = (
        not REPEATED_GROUP.search(pattern)
        and sum(map(pattern.count, "*+{")) <= MAX_REPEATS
        and sum(map(pattern.count, "?(")) <= MAX_OPTIONAL_PARTS
    )
    if is_bounded:
        with suppress(re.error, OverflowError):
            return re.compile(rf"(?<![^.])(?:{pattern})$")
    raise ModelLoadError(f"{label} has the invalid or too complex key {pattern[:60]!r}; list the module names instead")


class PeftConfig:
    """The settings of one network's adapter. Module names are relative to that network."""

    def __init__(self, settings: Settings, origin: str) -> None:
        self.origin, self.is_rank_stabilized = origin, bool(settings.get("use_rslora"))
        alpha_key = "lora_alpha" if "lora_alpha" in settings else "alpha"  # the latter for LoHa and LoKr
        self.alphas = self._read_rules(settings, alpha_key, "alpha_pattern")
        self.ranks = self._read_rules(settings, "r", "rank_pattern")
        self.scale_settings = {key: settings[key] for key in SCALE_KEYS if key in settings}
        self.initialization = str(settings.get("init_lora_weights"))

    def _read_rules(self, settings: Settings, key: str, patterns_key: str) -> list[tuple[re.Pattern[str], float]]:
        """Return patterns and their values, followed by the default value under a pattern that always matches."""
        patterns, label = settings.get(patterns_key) or {}, f"{self.origin}: {patterns_key}"
        if not isinstance(patterns, dict):
            raise ModelLoadError(f"{label} is {str(patterns)[:40]!r}; set it to a JSON object")
        rules = [(_compile_pattern(name, label), _parse_number(value, label)) for name, value in patterns.items()]
        if settings.get(key) is not None:
            rules.append((re.compile(""), _parse_number(settings[key], f"{self.origin}: {key}")))
        return rules

    def get_rank(self, module: str) -> float | None:
        return next((rank for pattern, rank in self.ranks if pattern.search(module)), None)

    def get_scale(self, module: str, delta: WeightDelta) -> float | None:
        alpha = next((alpha for pattern, alpha in self.alphas if pattern.search(module)), None)
        rank = delta.rank or self.get_rank(module)  # PEFT scales a LoKr even if both factors are stored whole
        if alpha is None or not rank:
            return None
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


class DeclaredScales:
    """The scales that the metadata of `source` declares. `ranks` has the rank of each factored module."""

    def __init__(self, source: Checkpoint, ranks: Mapping[str, int]) -> None:
        self.source = source
        self.has_alpha_tensors = any(name.endswith(".alpha") for name in source.tensors)
        self.configs = self._read_header_configs() or self._read_peft_config(ranks)

    def _read_header_configs(self) -> dict[str, PeftConfig]:
        """Diffusers' pipelines prefix each setting with its component. A single network's settings have the key ''."""
        sections: dict[str, dict[str, object]] = {}
        for key, value in parse_json_object(self.source.metadata.get("lora_adapter_metadata")).items():
            component, _, name = key.rpartition(".")
            sections.setdefault(component, {})[name] = value
        origin = f"{self.source.path}: lora_adapter_metadata"
        return {component: PeftConfig(settings, origin) for component, settings in sections.items()}

    def _read_peft_config(self, ranks: Mapping[str, int]) -> dict[str, PeftConfig]:
        """A renamed file uses the configuration only if its names are PEFT's and its ranks agree."""
        has_peft_name = self.source.path.name.startswith(PEFT_STEM)
        has_peft_tensors = all(name.startswith(PEFT_PREFIX) for name in self.source.tensors)
        if not (has_peft_name or has_peft_tensors) or not (path := find_peft_config(self.source.path)):
            return {}
        try:
            config = PeftConfig(read_json(path), str(path))
        except OSError as error:
            raise ModelLoadError(f"cannot read {path}: {error.strerror}") from error
        for module, rank in ranks.items():
            if (declared_rank := config.get_rank(module.removeprefix(PEFT_PREFIX))) not in (None, rank):
                if not has_peft_name:
                    return {}
                message = f"{path} gives {module} the rank {declared_rank:g}, but in {self.source.name} it is {rank}"
                raise ModelLoadError(f"{message}; use the {PEFT_CONFIG_NAME} that was saved with these weights")
        if config.initialization.startswith(RESIDUAL_INITIALIZATIONS):
            message = f"{path}: init_lora_weights={config.initialization} needs a modified base model"
            raise ModelLoadError(f"{message}; save the adapter with PEFT's path_initial_model_for_weight_conversion")
        log.info("LoRA %s: using %s", self.source.name, PEFT_CONFIG_NAME)
        return {"": config}

    def export_header(self) -> dict[str, str]:
        """Return the header metadata that states the same PEFT settings, for a copy without the configuration file."""
        settings = {
            f"{component}.{key}" if component else key: value
            for component, config in self.configs.items()
            for key, value in config.scale_settings.items()
        }
        return {"lora_adapter_metadata": json.dumps(settings)} if settings else {}

    def get_scale(self, module: str, delta: WeightDelta) -> float:
        """Return the factor of a `delta` that has no scalar tensor, from the first source that declares one."""
        for get_declared_scale in (self._get_peft_scale, self._get_header_scale, self._get_kohya_scale):
            if (scale := get_declared_scale(module, delta)) is not None:
                return scale
        return 1

    def _get_peft_scale(self, module: str, delta: WeightDelta) -> float | None:
        component, _, relative_name = module.partition(".")
        if component in self.configs:
            return self.configs[component].get_scale(relative_name.removeprefix(PEFT_PREFIX), delta)
        fallbacks = ("",) if component.startswith(("text_encoder", "lora_te")) else ("", *DENOISER_COMPONENTS)
        config = next((self.configs[key] for key in fallbacks if key in self.configs), None)
        return config.get_scale(module.removeprefix(PEFT_PREFIX), delta) if config else None

    def _get_header_scale(self, module: str, delta: WeightDelta) -> float | None:
        """As in sd-cli: for plain LoRAs only, and `baked_scale` means that the factors include it."""
        metadata = self.source.metadata
        if "alpha" not in metadata or "baked_scale" in metadata or delta.kind != "plain":
            return None
        return _parse_number(metadata["alpha"], f"{self.source.path}: the header's alpha") / delta.rank

    def _get_kohya_scale(self, module: str, delta: WeightDelta) -> float | None:
        """Converters, resizers and mergers keep kohya's training settings after folding alpha into the factors.

        They therefore apply only to a file with kohya's names, the declared rank and no alpha tensors.
        """
        metadata = self.source.metadata
        has_kohya_names = module.startswith(KOHYA_PREFIXES) and f"{module}.lora_A.weight" not in self.source.tensors
        if self.has_alpha_tensors or "baked_scale" in metadata or not has_kohya_names or not delta.rank:
            return None
        alpha, rank = metadata.get("ss_network_alpha"), metadata.get("ss_network_dim")
        arguments = parse_json_object(metadata.get("ss_network_args"))
        factors = (ref for matrix in delta.matrices for ref in matrix if ref)
        if "conv_dim" in arguments and any(math.prod(ref.shape[2:]) > 1 for ref in factors):
            alpha, rank = arguments.get("conv_alpha", alpha), arguments["conv_dim"]
        if alpha in (None, "None", "Dynamic") or str(rank) not in ("None", str(delta.rank)):
            return None
        # To kohya's trainers, an alpha of 0 means the rank.
        return _parse_number(alpha, f"{self.source.path}: the header's ss_network_alpha") / delta.rank or 1
