"""Tests of T5 and its tokenizer against transformers, on trained weights with T5-XXL's architecture."""

import os

import huggingface_hub
import pytest
import torch
import transformers

from sdcli.checkpoints.sources import open_checkpoint
from sdcli.families.parts import read_part, validate_part
from sdcli.families.roles import T5 as ROLE
from sdcli.kernels.reference import Kernels
from sdcli.networks.t5.model import T5Encoder
from sdcli.nn.scope import Scope, TensorSource
from sdcli.options.prompt import parse_prompt
from sdcli.runtime.tensor_reading import read_into
from sdcli.tokenization.subword import pad_tokens, tokenize_t5_prompt
from tests.tokenization.test_subwords import PROMPTS

pytestmark = pytest.mark.filterwarnings("ignore")
# Read before the tests change XDG_CACHE_HOME, so that the model is downloaded only once.
HUB_CACHE_DIRECTORY = huggingface_hub.constants.HF_HUB_CACHE


@pytest.fixture(scope="module")
def directory():
    try:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            path = huggingface_hub.hf_hub_download("google/flan-t5-base", name, cache_dir=HUB_CACHE_DIRECTORY)
        return os.path.dirname(path)
    except Exception as error:
        pytest.skip(f"google/flan-t5-base cannot be downloaded ({type(error).__name__})")


@pytest.fixture(scope="module")
def reference_states(directory):
    """Return the token IDs, and transformers' hidden states by valid token count (None means no mask)."""
    tokens = tokenize_t5_prompt(
        parse_prompt("A lighthouse on a cliff at dusk, 35mm photograph. The sign reads OPEN."), 40
    )
    ids = torch.tensor([pad_tokens(tokens, 40, "T5").ids])
    reference = transformers.T5EncoderModel.from_pretrained(directory)
    with torch.inference_mode():
        return ids[0], {
            num_valid_tokens: reference(ids, ids != 0 if num_valid_tokens else None)[0][0]
            for num_valid_tokens in (None, len(tokens.ids))
        }


@pytest.mark.parametrize(
    ("dtype", "max_error"), [(torch.float32, 1e-5), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)], ids=str
)
def test_hidden_states_match_transformers(directory, reference_states, dtype, max_error):
    part = validate_part(read_part(ROLE, open_checkpoint("--t5xxl", directory)))
    tensors = {name: read_into(torch.empty(tensor.shape, dtype=dtype), tensor) for name, tensor in part.tensors.items()}
    t5, (ids, cases) = T5Encoder(Scope(TensorSource(tensors), Kernels(dtype)), part.config), reference_states
    for num_valid_tokens, expected in cases.items():
        error = (t5(ids, num_valid_tokens).float() - expected).norm() / expected.norm()
        print(f"{dtype}, {num_valid_tokens or 'all'} valid tokens: relative error {error:.1e}")
        assert error < max_error


def test_token_ids_match_transformers(directory):
    reference = transformers.AutoTokenizer.from_pretrained(directory)
    assert [tokenize_t5_prompt(parse_prompt(text), 512).ids for text in PROMPTS] == reference(PROMPTS).input_ids
