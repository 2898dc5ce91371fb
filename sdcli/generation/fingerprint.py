"""The fingerprint of an output: a hash of everything that determines it, built on a digest of each input file.

Both are embedded in the output. `--resume` compares the whole fingerprint. `--from-image`, whose flags may replace some
settings, compares the digests.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from sdcli.adapters.alphas import find_peft_config
from sdcli.checkpoints.hashes import (
    ADAPTER_HASH_DIGITS,
    MODEL_HASH_DIGITS,
    FileHash,
    compute_content_digest,
    make_lora_hash,
    make_model_hash,
)
from sdcli.checkpoints.tensors import Checkpoint, TensorRef
from sdcli.image_metadata.generation import Generation
from sdcli.image_metadata.parameters import IMAGE_LABELS, format_parameters
from sdcli.image_metadata.settings_line import iterate_numbered_keys
from sdcli.options.table import FIELDS
from sdcli.planning.planner import Plan
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import GenerationSettings

FINGERPRINT_LABEL, DIGESTS_LABEL = "Generation hash", "File hashes"
MODEL_HASH_LABEL = "Model hash"
LORA, EMBEDDING, NEGATIVE_EMBEDDING = "lora", "embedding", "negative_embedding"  # the roles of files in prompts
TOKENIZER = "tokenizer"
ADAPTER_LABELS = {LORA: "Lora hashes", EMBEDDING: "TI hashes"}
FINGERPRINT_DIGITS = 16
CHANGED_FILE_MESSAGE = "{} is not the file that the image was made with (its hash differs)"


class InputFile(NamedTuple):
    role: str  # the field of its flag, or its role in a prompt
    name: str
    digest: str


class InputHashes:
    """The hashes of a command's input files. Each file is read at most once."""

    def __init__(self) -> None:
        self.checkpoint_digests: dict[Path, str] = {}
        self.get_model_hash = cache(make_model_hash)
        self.get_lora_hash = cache(make_lora_hash)
        self.get_file_digest = cache(lambda path: compute_content_digest(path, ()))

    def list_weight_files(self, model: Model, settings: GenerationSettings) -> list[InputFile]:
        """Return the model parts, and in prompt order the LoRAs and embeddings, that determine the output."""
        loras = {os.path.realpath(lora.path): lora for lora in model.loras}
        lora_paths = (model.lora_paths.get(tag.name) for tag in settings.prompt.loras)
        applied_loras = filter(None, (loras.get(os.path.realpath(path)) for path in lora_paths if path))
        checkpoints = [*sorted(model.sources.items()), *((LORA, lora) for lora in applied_loras)]
        files = [InputFile(role, source.name, self.digest_checkpoint(source, role)) for role, source in checkpoints]
        paths = [(TOKENIZER, model.tokenizer_path)] if model.tokenizer_path else []
        prompts = {EMBEDDING: settings.prompt, NEGATIVE_EMBEDDING: settings.negative_prompt}
        for role, prompt in prompts.items():
            embedding_paths = (embedding.file for embedding in prompt.embeddings)
            if role == EMBEDDING or len(settings.branch_kinds) > 1:
                paths += [(role, path) for path in embedding_paths if path in settings.embedding_files]
        return files + [InputFile(role, path.name, self.get_file_digest(path)) for role, path in paths]

    def list_sharing_hashes(self, model: Model, settings: GenerationSettings) -> Iterator[tuple[str, Path, FileHash]]:
        """Yield the role, the path and the full SHA-256 prefix of each file that sharing sites look up."""
        role = "model" if "model" in model.sources else "diffusion_model"
        source = model.sources[role]
        if source.path == next(iter(source.tensors.values())).file:  # neither a directory nor a shard index
            yield role, source.path, self.get_model_hash(source.path)
        for lora in model.loras:
            yield LORA, lora.path, self.get_lora_hash(lora.path)
        for path in settings.embedding_files:
            yield EMBEDDING, path, self.get_model_hash(path, ADAPTER_HASH_DIGITS)

    def format_sharing_hashes(self, model: Model, settings: GenerationSettings) -> tuple[str | None, dict[str, str]]:
        """Return the model's hash and the fields for LoRAs and embeddings, without hashes that are not ready yet."""
        model_hash, items_by_label = None, defaultdict(list)
        for role, path, file_hash in self.list_sharing_hashes(model, settings):
            if role not in ADAPTER_LABELS:
                model_hash = file_hash.value
            elif file_hash.value:
                items_by_label[ADAPTER_LABELS[role]].append(f"{path.stem}: {file_hash.value}")
        return model_hash, {label: ", ".join(items) for label, items in items_by_label.items()}

    def format_digests(self, model: Model, settings: GenerationSettings) -> str:
        return " ".join(f"{file.role}={file.digest}" for file in self.list_weight_files(model, settings))

    def compute_fingerprint(self, model: Model, settings: GenerationSettings, seed: int, plan: Plan) -> str:
        """Return a hash of the parameters of the image for `seed`, its files' digests and the numerics of `plan`."""
        fields = {DIGESTS_LABEL: self.format_digests(model, settings), **describe_numerics(plan)}
        parameters = format_parameters(settings, seed, model.source_names, None, fields)
        without_version = parameters.rpartition(", Version: ")[0]
        return hashlib.sha256(without_version.encode()).hexdigest()[:FINGERPRINT_DIGITS]

    def find_changed_files(
        self,
        recorded: Generation,
        model: Model,
        settings: GenerationSettings,
        is_exempt: Callable[[str], bool] = lambda role: False,
    ) -> Iterator[tuple[str, str]]:
        """Yield the role and a description of each recorded file that is changed or missing, unless it is exempt."""
        files = *self.list_weight_files(model, settings), *_list_image_files(settings)
        for role, digests in _parse_recorded_digests(recorded).items():
            role_files = [file for file in files if file.role == role]
            if is_exempt(role) or (role == NEGATIVE_EMBEDDING and len(settings.branch_kinds) == 1):
                continue
            if len(role_files) < len(digests) and role in (LORA, EMBEDDING, NEGATIVE_EMBEDDING, TOKENIZER):
                yield role, f"its {role.replace('_', ' ')} was not found"
            for file, digest in zip(role_files, digests, strict=False):
                if file.digest != digest:
                    yield role, CHANGED_FILE_MESSAGE.format(file.name)
        for role, path, file_hash in self.list_sharing_hashes(model, settings):
            recorded_hash = None if is_exempt(role) else _find_sharing_hash(recorded, role, path)
            if recorded_hash and recorded_hash != file_hash.compute_value():
                yield role, CHANGED_FILE_MESSAGE.format(path.name)
        prompt_text = " ".join(prompt.text for prompt in settings.branch_prompts).lower()
        for name in set(_list_embedding_names(recorded)) - {path.stem for path in settings.embedding_files}:
            if DIGESTS_LABEL not in recorded.other and name.lower() in prompt_text:
                yield EMBEDDING, f"its embedding {name} was not found"

    def is_recorded_model(self, recorded: Generation, checkpoint: Checkpoint) -> bool:
        """Return whether `checkpoint` has the contents of the model in `recorded`, regardless of its name."""
        digests = _parse_recorded_digests(recorded)
        if model_digests := digests.get("diffusion_model") or digests.get("model"):
            return self.digest_checkpoint(checkpoint, "model") in model_digests
        model_hash = _find_sharing_hash(recorded, "model", checkpoint.path)
        is_comparable = model_hash is not None and checkpoint.path.is_file()
        return is_comparable and model_hash == self.get_model_hash(checkpoint.path).compute_value()

    def digest_checkpoint(self, checkpoint: Checkpoint, role: str) -> str:
        if checkpoint.path not in self.checkpoint_digests:
            tensors_by_file: dict[Path, list[TensorRef]] = defaultdict(list)
            for tensor in checkpoint.tensors.values():
                tensors_by_file[tensor.file].append(tensor)
            paths = set(checkpoint.files)
            if role == LORA and (peft_config_path := find_peft_config(checkpoint.path)):
                paths.add(peft_config_path)
            parts = sorted(compute_content_digest(path, tensors_by_file[path]) for path in paths)
            self.checkpoint_digests[checkpoint.path] = hashlib.sha256(" ".join(parts).encode()).hexdigest()[
                :MODEL_HASH_DIGITS
            ]
        return self.checkpoint_digests[checkpoint.path]


def describe_numerics(plan: Plan) -> dict[str, str | None]:
    """Return the embedded fields for the choices of `plan` that change pixels."""
    reduced_types = [
        f"{name}={placement.dtype}"
        for name, placement in plan.components.items()
        if placement.dtype != "f32" and name != "preview"
    ]
    tiles = plan.tiles
    return {
        "Compute type": " ".join(reduced_types) or None,
        "VAE tile size": f"{tiles.width}x{tiles.height}" if tiles else None,
        "VAE tile overlap": str(tiles.overlap) if tiles else None,
    }


def has_recorded_embeddings(recorded: Generation) -> bool:
    digests = _parse_recorded_digests(recorded)
    return bool(_list_embedding_names(recorded) or digests.keys() & {EMBEDDING, NEGATIVE_EMBEDDING})


def _list_embedding_names(recorded: Generation) -> list[str]:
    named_hashes = recorded.other.get(ADAPTER_LABELS[EMBEDDING], "") if recorded.writer == "sdcli" else ""
    return re.findall(r"(?:^|, )([^,]+): \w+", named_hashes)


def shift_seeds(settings: GenerationSettings, first_seed: int) -> GenerationSettings:
    """Return `settings` for a batch of the same length that starts at `first_seed`."""
    return replace(settings, seeds=range(first_seed, first_seed + len(settings.seeds)))


def _list_image_files(settings: GenerationSettings) -> Iterable[InputFile]:
    return (
        InputFile(FIELDS[flag], Path(image.name).name, image.digest)
        for flag, images in settings.inputs.images.items()
        for image in images
    )


def _parse_recorded_digests(recorded: Generation) -> Mapping[str, list[str]]:
    """Return the digests in `recorded` by role."""
    digests: dict[str, list[str]] = defaultdict(list)
    if recorded.writer != "sdcli":
        return digests
    for item in recorded.other.get(DIGESTS_LABEL, "").split():
        role, _, digest = item.partition("=")
        digests[role].append(digest)
    image_roles = (
        FIELDS[flag]
        for flag, label in IMAGE_LABELS.items()
        for _ in takewhile(recorded.other.get, iterate_numbered_keys(label))
    )
    for role, digest in zip(image_roles, recorded.other.get("Image hashes", "").split(), strict=False):
        digests[role].append(digest)
    return digests


def _find_sharing_hash(recorded: Generation, role: str, path: Path) -> str | None:
    """Return the recorded SHA-256 prefix of the file at `path`. A large file's may have been left out."""
    if role not in ADAPTER_LABELS:
        match = re.fullmatch(rf"([0-9a-f]{{{MODEL_HASH_DIGITS}}})", recorded.other.get(MODEL_HASH_LABEL, "").lower())
    elif recorded.writer == "sdcli" and DIGESTS_LABEL not in recorded.other:  # digests do not depend on unique names
        named_hashes = recorded.other.get(ADAPTER_LABELS[role], "")
        match = re.search(rf"(?:^|, ){re.escape(path.stem)}: (\w+)", named_hashes)
    else:
        match = None
    return match[1] if match else None
