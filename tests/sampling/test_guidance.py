from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from sdcli.sampling.guidance import ForwardPass, Guider
from tests.sampling.toy import SD_CLI_RESULTS, collect_steps, resolve_settings


@pytest.mark.parametrize("command_line", SD_CLI_RESULTS["guidance"])
def test_guidance_matches_sd_cli(command_line):
    expected = torch.tensor(SD_CLI_RESULTS["guidance"][command_line])
    assert_close(collect_steps(command_line)[-1].x.flatten(), expected, atol=1e-5 * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize(
    ("flags", "branches"),
    [
        ("--cfg-scale 1", "prompt"),
        ("--cfg-scale 5", "prompt negative"),
        ("--cfg-scale 1 --extra-sample-args guidance_schedule=3x2", "prompt negative"),
        ("--cfg-scale 1 --img-cfg-scale 2", "prompt negative imageless"),
        ("--cfg-scale 2 --img-cfg-scale 2", "prompt imageless"),
    ],
)
def test_only_branches_with_weight_are_run(flags, branches):
    assert resolve_settings(f"flow {flags}")[1].branches == tuple(branches.split())


def test_layers_are_skipped_on_steps_1_to_3_of_20():
    guider, requested_passes = Guider(resolve_settings("flow --slg-scale 2.5 --skip-layers [1,3]")[1], 20), []
    for step in range(1, 21):
        guider(lambda passes: requested_passes.append(passes) or torch.ones(len(passes), 2, 2, 1), step, False)
    assert (
        requested_passes
        == [[ForwardPass(0), ForwardPass(1), ForwardPass(0, frozenset({1, 3}))]] * 3
        + [[ForwardPass(0), ForwardPass(1)]] * 17
    )


@pytest.mark.parametrize("extra_args", ["", ",apg_eta=0.5"])
def test_constant_guidance_schedule_equals_cfg_scale(extra_args):
    scheduled = collect_steps(f"flow --steps 4 --cfg-scale 1 --extra-sample-args guidance_schedule=3x4{extra_args}")
    assert_close(
        scheduled[-1].x, collect_steps(f"flow --steps 4 --cfg-scale 3 --extra-sample-args {extra_args},")[-1].x
    )


@pytest.mark.parametrize("norm", ["match", "limit"])
def test_cfg_norm_rescales_each_token(norm):
    def split_tokens(latent):
        return latent.reshape(-1, 3, 2, 2, 2, 4).transpose(2, 3).reshape(-1, 6, 16)

    outputs = torch.randn(2, 6, 4, 4, generator=torch.Generator().manual_seed(0))
    prompt, negative = split_tokens(outputs)
    unscaled = negative + 0.1 * (prompt - negative)
    ratio = prompt.norm(dim=-1, keepdim=True) / unscaled.norm(dim=-1, keepdim=True)
    assert ratio.min() < 1 < ratio.max()
    guided, _ = Guider(replace(resolve_settings("flow --cfg-scale 0.1")[1], cfg_norm=norm), 1)(
        lambda _: outputs, 1, False
    )
    assert_close(split_tokens(guided)[0], unscaled * (ratio if norm == "match" else ratio.clamp(max=1)))
