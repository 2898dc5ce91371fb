"""HunyuanImage-3's chat template, from the files that are published with its weights."""

import ast
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from sdcli.errors import ModelLoadError

START_TOKEN = "<|startoftext|>"
CFG_TOKEN = "<cfg>"
SEPARATOR_TOKEN = "<joint_img_sep>"
END_OF_IMAGE_TOKEN = "<eoi>"
MAX_SOURCE_BYTES = 1 << 20
SYSTEM_PROMPT_VARIABLES = {
    "en_unified": "unified_system_prompt_en",
    **{name: f"t2i_system_prompt_{name}" for name in ("en_vanilla", "en_recaption", "en_think_recaption")},
}

TokenIds = tuple[int, ...]


def read_tokenizer(path: Path) -> Tokenizer:
    if not path.is_file():
        raise ModelLoadError(f"{path} was not found; download the model's tokenizer.json, or name it with --tokenizer")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises the base class
        raise ModelLoadError(f"{path} is not a tokenizer ({error}); name the model's own with --tokenizer") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def read_system_prompt(path: Path, name: str) -> str:
    """Return the system prompt `name`, a string constant in the Python file `path`, which is parsed but never run."""
    if not path.is_file():
        raise ModelLoadError(f"{path} was not found; it contains this model's system prompt, so download it")
    try:
        with path.open("rb") as file:
            statements = ast.parse(file.read(MAX_SOURCE_BYTES)).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ModelLoadError(f"{path} is damaged ({error}); download it again") from error
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(target)], ast.Constant(str(text))) if target == SYSTEM_PROMPT_VARIABLES[name]:
                return text.strip()
    raise ModelLoadError(f"{path} does not set {SYSTEM_PROMPT_VARIABLES[name]} to a string; download the model's own")


@dataclass(frozen=True)
class ChatTemplate:
    """Each segment is tokenized separately. The base model has no chat turns, only the prompt and then the image."""

    tokenizer: Tokenizer
    is_instruct: bool
    system_prompt: str
    base_size: int

    def encode_text(self, *segments: str) -> TokenIds:
        encodings = (self.tokenizer.encode(segment, add_special_tokens=False) for segment in segments)
        return tuple(token_id for encoding in encodings for token_id in encoding.ids)

    def get_special_ids(self, *tokens: str) -> TokenIds:
        token_ids = []
        for token in tokens:
            if (token_id := self.tokenizer.token_to_id(token)) is None:
                raise ModelLoadError(f"it has no token {token}")
            token_ids.append(token_id)
        return tuple(token_ids)

    def mask_tokens(self, token_ids: TokenIds) -> TokenIds:
        """Return the replacement for `token_ids` in the unconditional branch."""
        return self.get_special_ids(CFG_TOKEN) * len(token_ids)

    @property
    def system_prefix(self) -> TokenIds:
        """The tokens before the reference images, which the prompt follows."""
        user_turn = ("\n\n" if self.system_prompt else "", "User: ") if self.is_instruct else ()
        return self.get_special_ids(START_TOKEN) + self.encode_text(self.system_prompt, *user_turn)

    @property
    def assistant_prefix(self) -> TokenIds:
        return self.encode_text("\n\n", "Assistant: ") if self.is_instruct else ()

    @property
    def image_prefix(self) -> TokenIds:
        """The tokens before an image's ratio token."""
        return self.get_special_ids("<boi>", f"<img_size_{self.base_size}>")

    @property
    def answer_prefix(self) -> TokenIds:
        """The tokens before the generated image's ratio token."""
        return (self.get_special_ids("<answer>") if self.is_instruct else ()) + self.image_prefix

    def get_ratio_ids(self, bucket_index: int) -> TokenIds:
        return self.get_special_ids(f"<img_ratio_{bucket_index}>")

    def get_stage_tags(self, stage: str) -> TokenIds:
        """Return the opening and the closing tag of `stage`."""
        return self.get_special_ids(f"<{stage}>", f"</{stage}>")

    def validate_vocabulary(self, bucket_count: int, model_vocabulary_size: int) -> None:
        """Raise ModelLoadError if the tokenizer lacks a special token, or has more tokens than the model."""
        self.get_special_ids(START_TOKEN, CFG_TOKEN, SEPARATOR_TOKEN, END_OF_IMAGE_TOKEN)
        _ = self.answer_prefix
        for bucket_index in range(bucket_count):
            self.get_ratio_ids(bucket_index)
        for stage in ("think", "recaption"):
            self.get_stage_tags(stage)
        if max(self.tokenizer.get_vocab().values()) >= model_vocabulary_size:
            raise ModelLoadError(f"it has more than the model's {model_vocabulary_size} tokens")
