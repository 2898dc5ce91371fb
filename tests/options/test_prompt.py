from pathlib import Path

import pytest

from sdcli.errors import InvalidRequestError
from sdcli.options.prompt import EmbeddingSpan, parse_prompt, read_prompt
from sdcli.options.tags import EMBEDDING_TAG, LORA_TAG, parse_tag
from sdcli.tokenization.clip_chunks import build_clip_chunks
from sdcli.tokenization.subword import tokenize_t5_prompt


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("a (red) cat", [("a ", 1), ("red", 1.1), (" cat", 1)]),
        ("((a)) [b]", [("a", 1.21), (" ", 1), ("b", 0.9091)]),
        ("(a (b:2):0.5)", [("a ", 0.5), ("b", 1)]),
        ("(open", [("open", 1.1)]),
        ("closed) ]:1.2)", [("closed) ]:1.2)", 1)]),
        (r"\(a\) \[b\] \\", [("(a) [b] \\", 1)]),
        ("(a: 1.5)", [("a: 1.5", 1.1)]),
        ("DAYBREAK", [("DAYBREAK", 1)]),
    ],
)
def test_brackets_set_span_weights(text, spans):
    [section] = parse_prompt(text).sections
    assert [(span.text, round(span.weight, 4)) for span in section] == spans


def test_prompt_at_the_length_and_nesting_limits_is_parsed():
    [[span]] = parse_prompt("[" * 100 + "." * 19_900).sections
    assert span == ("." * 19_900, pytest.approx(1.1**-100))


def test_break_splits_even_inside_brackets():
    assert parse_prompt("(a BREAK b:2)").sections == ((("a ", 2),), ((" b", 2),))


@pytest.mark.parametrize("text", ["(a:.)", "(a:1.2.3)", "(" * 99 + "a", "[" * 101, "a" * 20_001, "a\0b", "\udcff"])
def test_invalid_prompts_are_rejected(text):
    with pytest.raises(InvalidRequestError, match=r"^--prompt: "):
        read_prompt("--prompt", text, None)


@pytest.mark.parametrize("content", [b"caf\xc3\xa9\ncat", b"\xef\xbb\xbfcaf\xc3\xa9\r\ncat"])
def test_prompt_file_ignores_bom_and_crlf(content):
    Path("p.txt").write_bytes(content)
    assert read_prompt("--prompt", "", Path("p.txt")).text == "café\ncat"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_non_utf8_prompt_file_is_rejected(encoding):
    Path("p.txt").write_text("café cat", encoding)
    with pytest.raises(InvalidRequestError, match="not UTF-8"):
        read_prompt("--prompt", "", Path("p.txt"))


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (b"a cat\n", "a cat"),
        (b"a cat\r\n", "a cat"),
        (b"a cat\r\n\r\n \t\r\n  ", "a cat"),
        (b" a\n\ncat \n\n", " a\n\ncat "),
        (b"\n", ""),
    ],
)
def test_prompt_file_equals_the_same_text_without_final_newlines(content, expected_text):
    Path("p.txt").write_bytes(content)
    assert read_prompt("--prompt", "", Path("p.txt")) == read_prompt("--prompt", expected_text, None)


def test_final_newline_of_a_typed_prompt_is_kept():
    assert read_prompt("--prompt", "a cat\n", None).sections == ((("a cat\n", 1),),)


@pytest.mark.parametrize(
    ("tag", "expected_fields"),
    [
        ("<lora:ink>", ("ink", 1, 1, False)),
        ("<LoRA:Ink:-0.5>", ("Ink", -0.5, -0.5, False)),
        ("<LYCO:ink:0.5>", ("ink", 0.5, 0.5, False)),
        ("<lora:|HIGH_NOISE|ink>", ("ink", 1, 1, True)),
        ("<lora:ink:0.25:0.75>", ("ink", 0.75, 0.25, False)),
        ("<lora:ink:unet=0.75:TE=0>", ("ink", 0.75, 0, False)),
        ("<lora:ink:0.5:unet=2>", ("ink", 2, 0.5, False)),
        (r"<lora:C:\loras\ink>", (r"C:\loras\ink", 1, 1, False)),
    ],
)
def test_lora_tag_variants_are_parsed(tag, expected_fields):
    prompt = parse_prompt(f"a {tag}cat")
    [lora] = prompt.loras
    assert (lora.name, lora.strength, lora.encoder_strength, lora.high_noise) == expected_fields
    assert prompt.sections == ((("a cat", 1),),) and prompt.literal_text == "a cat"
    assert LORA_TAG.findall(f"a {tag}cat") == [tag] and parse_tag(tag) == lora


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("<lora:ink:1:lbw=MIDD>", "'lbw=MIDD' is not supported"),
        ("<lora:ink:1:1:dyn=4>", "'dyn=4' is not supported"),
        ("<lora:ink:nan>", "'nan' is not a weight"),
        ("<LYCO:ink:1", "not closed"),
        ("<ly<lora:ink>co:ink>", "not closed"),
        ("<Image:cat.png>", "with -r"),
        (r"\\<image:cat.png>", "with -r"),
        ("<hypernet:anime:1>", "hypernetworks are not supported"),
        ("<embedding:>", "empty or not closed"),
        ("<embedding:pet.pt", "empty or not closed"),
    ],
)
def test_invalid_tags_are_rejected(text, expected_message):
    with pytest.raises(InvalidRequestError, match=f"^--prompt: .*{expected_message}"):
        read_prompt("--prompt", text, None)


def test_embedding_tags_are_weighted_and_their_paths_are_not_parsed():
    [section] = parse_prompt(r"a (<EMBEDDING:pet (2) [x].pt><embedding:b>:0.5) \\<embedding:c>").sections
    assert section == (("a ", 1), ("pet (2) [x].pt", 0.5), ("b", 0.5), (" \\", 1), ("c", 1))
    assert [isinstance(span, EmbeddingSpan) for span in section] == [False, True, True, False, True]


@pytest.mark.parametrize("tag", ["<embedding:/a/pet.pt>", "<image:/a/cat.png>", "<hypernet:a:1>", "<embedding:"])
def test_backslash_makes_a_tag_literal(tag):
    prompt = parse_prompt(f"a \\{tag}")
    assert prompt.sections == (((f"a {tag}", 1),),) and prompt.literal_text == f"a {tag}"
    assert prompt.text == f"a \\{tag}" and not EMBEDDING_TAG.search(prompt.text)


@pytest.mark.parametrize(
    ("path", "expected_path"),
    [
        *(
            (f"{directory}ink", "ink")
            for directory in ("/home/ann/", "//host/", "~/", "~ann/a/", "../ann/", "a/../../")
        ),
        *((f"{directory}ink", "ink") for directory in ("C:\\Users\\ann\\", "c:/ann/", "\\\\host\\ann\\", "..\\ann\\")),
        ("\\\\?\\C:\\ann\\ink", "ink"),
        *((path, path) for path in ("styles/ink", "styles\\ink", "./ink", "~ink", "a..b/ink")),
    ],
)
def test_published_text_has_no_external_paths(path, expected_path):
    template = "/usr/a <lora:{0}:0.5>(cat)<LYCO:|high_noise|{0}> <embedding:{0}.pt>"
    prompt = parse_prompt(template.format(path))
    assert prompt.text == template.format(expected_path)
    assert [lora.name for lora in prompt.loras] == [path, path] and prompt.sections[0][-1].text == f"{path}.pt"


def test_reducing_paths_changes_no_token():
    prompt, untagged_prompt = parse_prompt("a (red<lora:/home/ann/ink:1>) cat"), parse_prompt("a (red) cat")
    for candidate in (prompt, parse_prompt(prompt.text)):
        assert build_clip_chunks(candidate) == build_clip_chunks(untagged_prompt)
        assert tokenize_t5_prompt(candidate, 77) == tokenize_t5_prompt(untagged_prompt, 77)
        assert candidate.literal_text == "a (red) cat"
