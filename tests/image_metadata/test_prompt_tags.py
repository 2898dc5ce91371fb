"""LoRA lists become prompt tags, and no tag names a file outside the user's directories."""

import json

import pytest

from sdcli.image_metadata.dialects import from_texts
from sdcli.image_metadata.replay import replay
from sdcli.options.prompt import parse_prompt
from sdcli.tokenization.clip import tokenize


def replay_parameters(parameters):
    return replay(from_texts({"parameters": parameters if isinstance(parameters, str) else json.dumps(parameters)}))


@pytest.mark.parametrize(
    "parameters",
    [
        {"sui_image_params": {"prompt": "a cat", "loras": ["ink", "off"], "loraweights": ["0.5", "0"]}},
        {"sui_image_params": {"prompt": "a cat", "loras": "ink,off", "loraweights": "0.5,0"}},
        {"sui_image_params": {"prompt": "a cat <lora:ink:0.5>", "loras": ["ink"], "loraweights": ["0.5"]}},
        {"positive_prompt": "a cat", "loras": [{"model": {"name": "ink"}, "weight": 0.5}]},
        {"positive_prompt": "a cat", "loras": [{"lora": {"model_name": "ink"}, "weight": 0.5}]},
        {"c": "a cat", "scale": 1, "lora": [{"model": "ink.safetensors", "weight": 0.500000012}]},
        {"prompt": "a cat", "loras": [["ink", 0.5, "hash"]], "lora_combined_1": "ink.safetensors : 0.5"},
        {"prompt": "a cat", "lora_combined_1": "ink.safetensors : 0.5"},
        {"prompt": "a cat", "use_lora_model": ["ink"], "lora_alpha": [0.5]},
        'a cat\nSteps: 1, Lora weights: "ink: 0.5, off: 0.0"',
        "a cat\nSteps: 1, AddNet Enabled: True, AddNet Model 1: ink(0a1b), AddNet Weight A 1: 0.5",
    ],
)
def test_listed_loras_become_tags(parameters):
    settings = replay_parameters(parameters)
    assert (settings.flags["--prompt"], settings.dropped) == ("a cat <lora:ink:0.5>", ["the size (not recorded)"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("styles/ink", "styles/ink"),
        ("./styles/ink", "./styles/ink"),
        ("/home/user/ink", "ink"),
        ("a/../../ink", "ink"),
        ("..\\ink", "ink"),
        (".. /ink", "ink"),
        ("C:\\loras\\ink", "ink"),
        ("\\\\server\\share\\ink", "ink"),
        ("~/ink", "ink"),
    ],
)
def test_lora_paths_are_confined(name, expected):
    for parameters in (f"<lora:{name}:1>\nSteps: 1", {"prompt": "", "loras": [name]}):
        assert replay_parameters(parameters).flags["--prompt"] == f"<lora:{expected}:1>"


@pytest.mark.parametrize(
    "lora", [["a<b>c", 1], ["|high_noise|a", 1], ["a", "1><lora:/x:1"], [{"a": 1}, 1], ["a", None]]
)
def test_a_listed_lora_cannot_inject_a_tag(lora):
    settings = replay_parameters({"prompt": "a cat", "loras": [lora]})
    assert not parse_prompt(settings.flags["--prompt"]).loras and "LoRA" in settings.complaint


@pytest.mark.parametrize(
    ("prompt", "expected_prompt"),
    [
        ("a <embedding:/home/name/pet.pt>", "a <embedding:pet.pt>"),
        ("a <EMBEDDING:~/pet> <lyco:../ink>", "a <EMBEDDING:pet> <lyco:ink>"),
        ("a <embedding:pets/cat.pt>", "a <embedding:pets/cat.pt>"),
        ("a <hypernet:ink:1> cat", "a  cat"),
        ("a <embed<lora:x:1>ding:/etc/pet>", "a embed<lora:x:1>ding:/etc/pet>"),
        ("a <embed<hypernet:x>ding:/etc/pet>", "a embedhypernet:x>ding:/etc/pet>"),
    ],
)
def test_replay_confines_every_kind_of_tag(prompt, expected_prompt):
    assert replay_parameters(f"{prompt}\nSteps: 1, Seed: 1").flags["--prompt"] == expected_prompt


def test_tags_that_version_0_1_read_as_text_stay_text():
    text = "a <image:x> <embedding:y> cat"
    prompt = parse_prompt(replay_parameters(f"{text}\nSteps: 1, Seed: 1, Version: sdcli 0.1.0").flags["--prompt"])
    assert "".join(span.text for span in prompt.sections[0]) == text
    text = "a <lyco:x:1> embedding:pet"
    replayed = replay_parameters(f"{text}\nSteps: 1, Seed: 1, Clip skip: 1, Version: sdcli 0.1.0").flags["--prompt"]
    assert not parse_prompt(replayed).loras and "embedding:" not in replayed and tokenize(replayed) == tokenize(text)
