import pytest

from sdcli.errors import SdcliError
from sdcli.jobs.sampling import Abilities
from sdcli.options.sampling import layer_list, sigma_list
from tests.sampling.toy import ABLE, resolved

EXTRA = "--extra-sample-args"


@pytest.mark.parametrize(
    ("line", "scheduler", "eta"),
    [
        ("eps", "discrete", 1),
        ("eps --sampling-method lcm", "lcm", 0),
        ("eps --sampling-method lcm --scheduler normal", "discrete", 0),
        ("flux --sampling-method tcd", "lcm", 0),
        ("eps --sampling-method ddim_trailing", "simple", 0),
        ("edm_v --sampling-method lcm", "exponential", 0),
        ("flux --sampling-method er_sde", "flux", 1),
    ],
)
def test_defaults(line, scheduler, eta):
    settings = resolved(line)[1]
    assert (settings.scheduler, settings.eta) == (scheduler, eta)


def test_lists_as_sd_cli_embeds_them():
    assert layer_list("[7, 8, 9, ]") == layer_list("7,8,9") == (7, 8, 9)
    assert sigma_list("[14.6100, 0.0000]") == (14.61, 0)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("eps --sigmas 1", "at least two"),
        ("eps --sigmas 1,0,0", "only the last"),
        ("eps --sigmas 1,2,0", "that fall"),
        ("flow --sigmas 1,1", "that fall"),
        ("eps --sigmas 1,nan,0", "a number"),
        ("flow --sigmas 14,1,0", "1 at most"),
        ("flow --flow-shift 0", "a factor from 0.01"),
        ("flux --flow-shift 30", "the log of a factor"),
        ("eps --scheduler flux", "for flow models"),
        ("flow --scheduler ays", "UNet"),
        ("eps --sampling-method tcd --eta 2", "from 0 to 1"),
        ("flow --slg-scale 2 --skip-layers [3,24]", "block 24, but this model's are 0 to 23"),
        ("flow --skip-layers [-1]", "whole number"),
        (f"eps {EXTRA} gama=2", "no key 'gama'.* gamma"),
        (f"eps {EXTRA} gamma", "gamma: expected a number"),
        (f"eps {EXTRA} guidance_schedule=7", "SCALExCOUNT"),
        (f"eps {EXTRA} guidance_schedule=7x0", "whole number"),
    ],
)
def test_refusals(line, words):
    with pytest.raises((ValueError, SdcliError), match=words):
        resolved(line)


@pytest.mark.parametrize(
    ("line", "abilities", "words"),
    [
        ("flow --sigmas 1,0 --flow-shift 3", ABLE, "--flow-shift has no effect: --sigmas"),
        ("eps --sigmas 1,0 --scheduler karras", ABLE, "--scheduler has no effect: --sigmas"),
        ("eps --sigmas 1,0 --steps 9", ABLE, "--steps has no effect: --sigmas"),
        ("eps --sampling-method heun --eta 1", ABLE, "heun does not use it"),
        ("eps --sampling-method er_sde --eta 0.5", ABLE, "all of its noise"),
        ("flow --sampling-method euler_a --eta 2", ABLE, "lowered to 1"),
        ("eps --sampling-method euler_cfg_pp", ABLE, "up to 2"),
        ("eps --img-cfg-scale 2", Abilities(), "inpainting or edit model"),
        ("flow --skip-layers [1]", ABLE, "needs --slg-scale"),
        ("flow --slg-scale 2 --skip-layers []", ABLE, "is empty"),
        ("flow --slg-scale 2 --steps 4", ABLE, "raise --skip-layer-end"),
        (f"eps {EXTRA} gamma=3", ABLE, "gamma has no effect: it needs --sampling-method euler_ge"),
        (f"eps {EXTRA} alpha=1", ABLE, "--scheduler beta"),
        (f"flux --flow-shift 1 {EXTRA} max_shift=2", ABLE, "without --flow-shift"),
        (f"flow --cfg-scale 1 {EXTRA} apg_eta=0", ABLE, "other than 1"),
        (f"flow --cfg-scale 1 {EXTRA} slg_uncond=1", ABLE, "other than 1"),
        (f"eps {EXTRA} strength_as_noise_level=1", Abilities(), "--init-img"),
        (f"eps {EXTRA} guidance_schedule=7x30", ABLE, "only the first 20"),
    ],
)
def test_a_flag_that_cannot_act_gets_one_warning(line, abilities, words, caplog):
    settings = resolved(line, abilities)[1]
    [message] = caplog.messages
    assert words in message
    assert abilities is ABLE or (settings.img_cfg_scale, settings.timestep_shift, settings.skip_layers) == (1, 0, None)


def test_flags_that_act_get_none(caplog):
    keys = "max_shift=2;terminal=0.2;lms_shift=0;apg_eta=0;slg_uncond=1;strength_as_noise_level=1;force_first_sigma=1"
    resolved(f"flow --sampling-method lms --scheduler ltx2 --img-cfg-scale 2 --skip-layers [1] {EXTRA} {keys}")
    assert not caplog.messages
