import pytest

from sdcli.options.sampler_names import AUTO, parse_sampler_name, parse_scheduler_name
from sdcli.options.sampling import SAMPLERS, SCHEDULERS


@pytest.mark.parametrize("convert_case", [str.lower, str.upper, str.title])
def test_canonical_names_parse_in_any_letter_case(convert_case):
    assert [parse_sampler_name(convert_case(name)) for name in SAMPLERS] == [(name, None) for name in SAMPLERS]
    expected = ["discrete" if name == "normal" else name for name in SCHEDULERS]
    assert [parse_scheduler_name(convert_case(name)) for name in SCHEDULERS] == expected


@pytest.mark.parametrize(
    ("text", "sampler", "scheduler"),
    [
        ("Auto", AUTO, None),
        ("dpmpp_2m", "dpm++2m", None),
        ("dpm_2", "dpm2", None),
        ("euler_ancestral", "euler_a", None),
        ("euler_ancestral_cfg_pp", "euler_a_cfg_pp", None),
        ("dpmpp_2m_sde_gpu", "dpm++2m_sde", None),
        ("gradient_estimation", "euler_ge", None),
        ("Euler a", "euler_a", None),
        ("Euler CFG++", "euler_cfg_pp", None),
        ("DDIM", "ddim_trailing", None),
        ("DDIM Trailing", "ddim_trailing", None),
        ("DPM++ 2S a Karras", "dpm++2s_a", "karras"),
        ("DPM++ 2M Karras", "dpm++2m", "karras"),
        ("DPM++ 2M SDE Exponential", "dpm++2m_sde", "exponential"),
        ("DPM++ 2M SGM Uniform", "dpm++2m", "sgm_uniform"),
        ("Euler A Trailing", "euler_a", "simple"),
        ("k_euler_ancestral", "euler_a", None),
        ("k_dpmpp_2m_ka", "dpm++2m", "karras"),
        ("sample_dpmpp_2s_ancestral", "dpm++2s_a", None),
        ("kdpm_2_k", "dpm2", "karras"),
    ],
)
def test_sampler_aliases_parse_to_canonical_names(text, sampler, scheduler):
    assert parse_sampler_name(text) == (sampler, scheduler)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SGM Uniform", "sgm_uniform"),
        ("Align Your Steps", "ays"),
        ("KL Optimal", "kl_optimal"),
        ("Uniform", "discrete"),
        ("auto", AUTO),
        ("Automatic", AUTO),
    ],
)
def test_scheduler_aliases_parse_to_canonical_names(text, expected):
    assert parse_scheduler_name(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("", "karras", "auto karras", "dpmpp_sde", "DPM++ SDE Karras", "uni_pc", "DPM2 a", "dpmpp_2s", "heunpp2"),
        *("dpmpp_2m_sde_heun", "dpmpp_3m_sde", "res_multistep_ancestral", "DPM++ 2M Polyexponential"),
    ],
)
def test_samplers_without_an_equivalent_are_rejected(text):
    with pytest.raises(ValueError, match="supported values are auto, euler, euler_a"):
        parse_sampler_name(text)


@pytest.mark.parametrize("text", ["", "k", "ddim_uniform", "linear_quadratic", "Polyexponential"])
def test_schedulers_without_an_equivalent_are_rejected(text):
    with pytest.raises(ValueError, match="supported values are auto, discrete, karras"):
        parse_scheduler_name(text)
