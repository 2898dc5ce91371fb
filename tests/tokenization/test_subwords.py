from pathlib import Path

import mistral_common
import pytest
from mistral_common.protocol.instruct.messages import SystemMessage, UserMessage
from mistral_common.protocol.instruct.request import InstructRequest
from mistral_common.tokens.tokenizers.instruct import InstructTokenizerV7
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from sdcli.families.flux2.pipeline import MISTRAL_PROMPT_PREFIX
from sdcli.options.prompt import parse_prompt
from sdcli.tokenization.subword import VOCABULARY_FILE_STEMS, flatten_prompt, tokenize_t5_prompt, tokenize_text

PROMPTS = [
    "",
    "a cat",
    " a  cat,\tsitting\n\non a mat ",
    "it's 1080p, f/2.8!! I'LL pay $12345.67",
    "caf\u00e9 \u00c9T\u00c9 cafe\u0301 \ufb01n \uff21",
    "\u732b\u3068\u72ac \U0001f408\u200d\u2b1b",
    "\u0414\u044b\u043c,\t\u0434\u044b\u043c\r\n",
    "camelCase HTTPServer a_b--c {x} \u201cquoted\u201d",
]


def test_mistral_chat_template_matches_mistral_common():
    tekken = Tekkenizer.from_file(Path(mistral_common.__file__).with_name("data") / "tekken_240911.json")
    reference, system = InstructTokenizerV7(tekken), MISTRAL_PROMPT_PREFIX.split("]")[1].split("[")[0]
    for text in filter(None, PROMPTS):
        request = InstructRequest(messages=[SystemMessage(content=system), UserMessage(content=text)])
        actual = tokenize_text(
            flatten_prompt(parse_prompt(text)).add_affixes(MISTRAL_PROMPT_PREFIX, "[/INST]"), "Mistral"
        )
        assert actual.ids == reference.encode_instruct(request).tokens


def test_qwen_special_tokens_have_the_published_ids():
    text = "<|endoftext|><|im_start|><|im_end|><|vision_start|><|vision_end|><|image_pad|><think></think>"
    assert tokenize_text(text, "Qwen3").ids == [151643, 151644, 151645, 151652, 151653, 151655, 151667, 151668]


@pytest.mark.parametrize("tokenizer_name", VOCABULARY_FILE_STEMS)
def test_weights_do_not_change_token_ids(tokenizer_name):
    tokens = tokenize_text(flatten_prompt(parse_prompt("a (red) cat")), tokenizer_name)
    assert tokens.ids == tokenize_text("a red cat", tokenizer_name).ids
    assert tokens.weights == [1] * (len(tokens.ids) - 2) + [1.1, 1]


def test_t5_prompt_has_one_end_token():
    assert tokenize_t5_prompt(parse_prompt("a (red) cat BREAK [a] dog"), 77).ids == [
        *tokenize_text("a red cat a dog", "T5").ids,
        1,
    ]


@pytest.mark.parametrize(
    "name", ["flux1-schnell", "sd3", "chroma", "flux2-dev", "z-image-turbo", "qwen-image", "longcat"]
)
def test_long_prompt_is_truncated_with_a_warning(sdcli, flow, name):
    prompt = "cat " * 10 + "BREAK " + "dog " * 300
    flags = "--steps", 1, "-W", 32, "-H", 32, "--cfg-scale", 2, "--model-args", "text_length=64"
    assert "ignores its last" in sdcli.expect_success("-m", flow(name)[1], "-p", prompt, "-n", "dull", *flags).err
