import pytest

from dev.pipelines import build_clip_tokenizer
from sdcli.options.prompt import parse_prompt
from sdcli.tokenization.clip import END_TOKEN_ID, START_TOKEN_ID, tokenize_clip_text
from sdcli.tokenization.clip_chunks import build_clip_chunks

A_ID, CAT_ID = 320, 2368


def test_token_ids_match_the_published_vocabulary():
    assert tokenize_clip_text("A photo of a CAT") == [A_ID, 1125, 539, A_ID, CAT_ID]


@pytest.mark.parametrize(
    "text",
    ["", "it's 1080p, f/2.8!!", "café ÉTÉ cafe\u0301", "猫と犬 🐈‍⬛", "Дым,\tдым\r\n", "a_b--c <|endoftext|> d"],
)
def test_tokenizer_matches_transformers(text):
    assert tokenize_clip_text(text) == build_clip_tokenizer()(text).input_ids[1:-1]


def test_long_prompt_is_split_into_padded_chunks():
    ids, weights = build_clip_chunks(parse_prompt("a " * 75 + "(cat:2)"), pad_token_id=0)
    assert ids == [[START_TOKEN_ID, *[A_ID] * 75, END_TOKEN_ID], [START_TOKEN_ID, CAT_ID, END_TOKEN_ID, *[0] * 74]]
    assert weights == [[1] * 77, [1, 2, *[1] * 75]]
    assert build_clip_chunks(parse_prompt("")).ids == [[START_TOKEN_ID, *[END_TOKEN_ID] * 76]]


def test_break_fills_its_chunk_with_end_tokens():
    ids, _ = build_clip_chunks(parse_prompt("a BREAK cat"), pad_token_id=0)
    assert ids == [[START_TOKEN_ID, A_ID, *[END_TOKEN_ID] * 75], [START_TOKEN_ID, CAT_ID, END_TOKEN_ID, *[0] * 74]]
