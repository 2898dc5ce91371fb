"""Textual inversion: replaces words of a prompt with learned token vectors."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from sdcli.adapters.file_search import find_adapter_file, find_embedding_file, list_adapter_files
from sdcli.checkpoints.sources import open_checkpoint
from sdcli.checkpoints.tensors import Checkpoint, TensorRef
from sdcli.errors import InvalidRequestError, ModelLoadError
from sdcli.families.parts import describe_checkpoint
from sdcli.networks.clip.config import CHUNK_TOKENS, ClipConfig
from sdcli.options.prompt import Embedding, EmbeddingSpan, Prompt, Span
from sdcli.options.tags import reduce_path
from sdcli.specs.family_spec import Model

log = logging.getLogger(__name__)

MAX_VECTORS = 10 * CHUNK_TOKENS
BUNDLED_TENSOR = re.compile(r"bundle_emb\.(?P<name>.+?)\.(?P<key>(string_to_param\.)?[^.]+)")
LITERAL_TAG = r"<(?:embedding|image|hypernet):[^<>]*>"  # one that was escaped
# ComfyUI's reference. A period after it is punctuation.
REFERENCE_PREFIX = r"(?<![\w<])embedding:"
REFERENCE_NAME = r"[^\s,]*[^\s,.]"

Source = Path | Checkpoint  # a file, or the tensors that a LoRA bundles


def resolve_embeddings(prompt: Prompt, model: Model, directory: Path | None) -> Prompt:
    """Resolve the embedding tags, references and trigger words of `prompt`. Only the files that it names are opened."""
    resolver = _Resolver(model, directory)
    sections = tuple(
        tuple(resolved_span for span in section for resolved_span in resolver.resolve_span(span))
        for section in prompt.sections
    )
    return replace(prompt, sections=sections, embeddings=tuple(resolver.embeddings.values()))


def _list_bundled_embeddings(loras: Iterable[Checkpoint]) -> dict[str, Checkpoint]:
    """Return the tensors of each embedding, keyed by its lower-case name. The first LoRA that has a name wins."""
    bundles: dict[str, Checkpoint] = {}
    for lora in loras:
        for tensor_name, ref in lora.tensors.items():
            if match := BUNDLED_TENSOR.fullmatch(tensor_name):
                bundle = bundles.setdefault(match["name"].lower(), Checkpoint(lora.path, {}))
                if bundle.path == lora.path:
                    bundle.tensors[match["key"]] = ref
    return bundles


class _Resolver:
    """Replaces each embedding reference in one prompt with an `EmbeddingSpan`, and collects the embeddings."""

    def __init__(self, model: Model, directory: Path | None) -> None:
        self.model, self.directory = model, directory and Path(os.path.expanduser(directory))
        self.is_supported = model.traits.text.uses_clip_chunks
        self.embeddings: dict[str, Embedding] = {}
        self.triggers: dict[str, Source] = {**_list_bundled_embeddings(model.loras)}
        if self.directory:
            try:
                self.triggers |= _list_embedding_files(self.directory.absolute(), self.directory.stat().st_mtime_ns)
            except OSError as error:
                raise ModelLoadError(f"--embd-dir: cannot read {directory}: {error.strerror}") from error

    def resolve_span(self, span: Span) -> Iterator[Span]:
        if isinstance(span, EmbeddingSpan):
            yield EmbeddingSpan(self._resolve_tag(span.text), span.weight)
            return
        offset = 0
        for match in self._find_mentions(span.text):
            if name := self._resolve_mention(match):
                yield Span(span.text[offset : match.start()], span.weight)
                yield EmbeddingSpan(name, span.weight)
                offset = match.end()
        yield Span(span.text[offset:], span.weight)

    def _find_mentions(self, text: str) -> Iterator[re.Match[str]]:
        """Find the references, and the trigger words that are whole words outside tags. The longest word wins."""
        lower_text = text.lower()
        words = sorted((word for word in self.triggers if word in lower_text), key=len, reverse=True)
        trigger = rf"(?:{'|'.join(map(re.escape, words)) or '(?!)'})(?!\w)"
        reference = rf"{REFERENCE_PREFIX}(?P<reference>{trigger}(?![-/]|\.\w)|{REFERENCE_NAME})"
        return re.finditer(rf"{LITERAL_TAG}|{reference}|(?<!\w){trigger}", text, re.IGNORECASE)

    def _resolve_tag(self, path: str) -> str:
        label = f"<embedding:{path}>"
        self._require_support(label)
        if not (file := find_embedding_file(path, self.directory)):
            searched_directories = f"'{Path.cwd()}'" + (f" and --embd-dir '{self.directory}'" if self.directory else "")
            raise ModelLoadError(
                f"{label}: no such file, searching from {searched_directories}; check the path, or set --embd-dir"
            )
        return self._load_embedding(label, file)

    def _resolve_mention(self, match: re.Match[str]) -> str | None:
        """Return the name of the embedding, or None if the match is plain text."""
        label, reference = match[0], match["reference"]
        source = self.triggers.get((reference or label).lower())
        if reference and not source and self.directory:
            source = find_adapter_file(reference, self.directory) if reduce_path(reference) == reference else None
            if not source and self.is_supported:
                raise ModelLoadError(f"{label}: no such file in --embd-dir '{self.directory}'; correct or remove it")
        if not source:
            if reference and self.is_supported:
                log.warning("%s is read as plain text, because --embd-dir is not set", label)
            return None
        if not reference and not self.is_supported:
            log.warning("%s takes no embeddings, so it reads %s as plain text", self.model.family.title, label)
            return None
        self._require_support(label)
        return self._load_embedding(label.lower(), source)

    def _require_support(self, label: str) -> None:
        if not self.is_supported:
            raise InvalidRequestError(
                f"{label}: {self.model.family.title} takes no embeddings; remove it from the prompt"
            )

    def _load_embedding(self, name: str, source: Source) -> str:
        """Record the embedding `name`, reading its header on first use. Returns `name`."""
        if name not in self.embeddings:
            is_bundled = isinstance(source, Checkpoint)
            # The leading directory makes it a file even if it is called demo.
            checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(name, os.path.join(".", source))
            parts = self.model.parts.items()
            hidden_sizes = {
                role: part.config.hidden_size for role, part in parts if isinstance(part.config, ClipConfig)
            }
            vectors = _select_vectors(checkpoint, hidden_sizes, self.model.family.title, name)
            self.embeddings[name] = Embedding(name, checkpoint.path, vectors, is_bundled)
            log.info("embedding %s: %d vectors", checkpoint.name, self.embeddings[name].vector_count)
        return name


@lru_cache(1)
def _list_embedding_files(directory: Path, mtime_ns: int) -> dict[str, Path]:
    """Cache the listing of `directory` for all prompts of a batch. `mtime_ns` invalidates it."""
    return list_adapter_files(directory)


def _is_vector_table(ref: TensorRef) -> bool:
    is_decodable = ref.format.is_readable and (ref.format.is_float or ref.format.is_packed)
    return len(ref.shape) in (1, 2) and ref.element_count > 0 and is_decodable


def _reshape_to_matrix(ref: TensorRef) -> TensorRef:
    if len(ref.shape) == 2:
        return ref
    return replace(ref, shape=(1, ref.element_count), strides=ref.strides and (0, *ref.strides))


def _select_vectors(
    source: Checkpoint, hidden_sizes: Mapping[str, int], title: str, label: str
) -> tuple[tuple[str, TensorRef], ...]:
    """Return the table in `source` for each role in `hidden_sizes`. `title` and `label` appear in error messages."""
    tables = {name: _reshape_to_matrix(ref) for name, ref in source.tensors.items() if _is_vector_table(ref)}
    # The refiner uses the second half of an SDXL embedding. Otherwise every tensor must be used.
    uses_all_tensors = len(source.tensors) == len(hidden_sizes) or (
        source.tensors.keys() == {"clip_l", "clip_g"} and "clip_g" in hidden_sizes
    )
    selected_tables = []
    for role, hidden_size in hidden_sizes.items():
        candidates = [tables[role]] if role in tables else tables.values()
        selected_tables += [(role, ref) for ref in candidates if ref.shape[1] == hidden_size][:1]
    if not uses_all_tensors or len(selected_tables) < len(hidden_sizes):
        expected_sizes = " and ".join(map(str, hidden_sizes.values()))
        message = f"{source.path} is {describe_checkpoint(source)}, and {title} needs vectors of size {expected_sizes}"
        raise ModelLoadError(f"{message}; remove {label} from the prompt")
    if len(lengths := {ref.shape[0] for _, ref in selected_tables}) > 1 or max(lengths) > MAX_VECTORS:
        raise ModelLoadError(
            f"{source.path} must have as many vectors for each text encoder, and at most {MAX_VECTORS}"
        )
    return tuple(selected_tables)
