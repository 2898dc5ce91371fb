"""In every family, each denoiser and text encoder tensor is matched by its dot- and underscore-separated keys."""

import pytest
import torch

from sdcli.errors import SdcliError
from sdcli.families.prefixes import find_role_prefix
from sdcli.runtime.tensor_reading import read_tensor
from tests.adapters.files import open_model, read_values, save_adapter
from tests.test_pairwise import CHOICES, model_directories, models, undistilled_weights, wan, weights  # noqa: F401


def get_lora_key_prefix(part, denoiser_role):
    if part.role is denoiser_role or set(part.role.prefixes) & set(denoiser_role.prefixes):
        return "unet"
    return {"text_encoder_2": "te2", "text_encoder_3": "te3"}.get(part.role.subdirectory, "te1")


@pytest.mark.parametrize("family", CHOICES["family"])
def test_deltas_equal_to_weights_double_the_weights(models, family):  # noqa: F811
    model, dot_key_tensors, underscore_key_tensors, expected = open_model(model=models(family)), {}, {}, {}
    for role, part in model.parts.items():
        if part.role.component not in ("diffusion", "te"):
            continue
        prefix, stored_prefix = (
            get_lora_key_prefix(part, model.family.denoiser),
            find_role_prefix(part.role, part.source) or "",
        )
        for name, tensor in part.tensors.items():
            if name.startswith("lm_head.") or not all(ref.name.endswith((".weight", ".bias")) for ref in tensor.pieces):
                continue
            expected[role, name] = 2 * read_values(tensor)
            for ref in tensor.pieces:
                module, _, parameter = ref.name.rpartition(".")
                suffix = "diff" if parameter == "weight" else "diff_b"
                delta = read_tensor(part.source.tensors[stored_prefix + ref.name]).float()
                dot_key_tensors[f"{prefix}.{module}.{suffix}"] = underscore_key_tensors[
                    f"lora_{prefix}_{module.replace('.', '_')}.{suffix}"
                ] = delta
    save_adapter("dotted", dot_key_tensors)
    save_adapter("flat", underscore_key_tensors)
    actual = open_model("<lora:dotted:0.5><lora:flat:0.5>", model=models(family))
    for (role, name), tensor in expected.items():
        torch.testing.assert_close(read_values(actual.parts[role].tensors[name]), tensor, msg=name)


@pytest.mark.parametrize("family", ["sensenova", "hunyuan"])
def test_unknown_layer_is_an_error_where_roles_share_a_file(models, family):  # noqa: F811
    save_adapter("unknown", {"diffusion_model.model.layers.0.unknown.diff": torch.zeros(4)})
    with pytest.raises(SdcliError, match="unknown is not in this model"):
        open_model("<lora:unknown>", model=models(family))
