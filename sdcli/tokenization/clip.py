"""CLIP's byte-pair tokenizer, built from the bundled merge list."""

import gzip
from functools import cache
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

START_TOKEN_ID, END_TOKEN_ID = 49406, 49407
MERGES_PATH = Path(__file__).with_name("vocabularies") / "clip-merges.txt.gz"
WORD_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


@cache
def _load_tokenizer() -> Tokenizer:
    lines = gzip.decompress(MERGES_PATH.read_bytes()).decode().split("\n")
    merges = [(left, right) for left, right in (line.split(" ") for line in lines)]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(f"{character}</w>" for character in alphabet), *("".join(pair) for pair in merges)]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, end_of_word_suffix="</w>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), behavior="removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.add_special_tokens(["<|startoftext|>", "<|endoftext|>"])
    return tokenizer


def tokenize_clip_text(text: str) -> list[int]:
    """Return the token ids of `text`, without start, end or padding tokens."""
    return list(_load_tokenizer().encode(text).ids)
