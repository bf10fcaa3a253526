"""What `pretrain_gpt` does before it imports Megatron."""

from dataclasses import fields

import pytest

from scale_bema import BEMAConfig, InputError
from scale_bema.errors import UnsupportedError
from scale_bema.pretrain_gpt import entry
from scale_bema.pretrain_gpt.flags import callback_options
from scale_bema.train.settings import BEMASettings


def options(text):
    return callback_options(f"--num-layers 2 --data-path 0.5 a 0.5 b {text} --bf16".split())


def test_without_bema_there_is_no_callback():
    assert options("") is options("--no-bema-tune") is None
    with pytest.raises(InputError, match="--bema-update-after needs --bema"):
        options("--bema-update-after 0")


def test_the_defaults_are_the_trainers():
    given = options("--bema")
    assert (given["config"], given["update_freq"]) == (BEMAConfig(), "auto")
    assert (given["hf_config"], given["snapshot"].enabled) == ("auto", True)


def test_each_setting_of_the_trainer_has_a_flag():
    given = options(
        "--bema --bema-update-freq=5 --bema-ema-power 0.4 --bema-bias-power 0.3 --bema-lag 2 "
        "--bema-update-after 7 --bema-multiplier 2 --bema-min-ema-multiplier 1e-2 "
        "--bema-method ema --bema-gamma 7 --bema-offload all --no-bema-tune "
        "--bema-tune-examples 64 --bema-extra slow update-freq=50 --bema-extra p method=power"
    )
    assert given["config"] == BEMAConfig(5, 0.4, 0.3, 2, 7, 2, 0.01, "ema", None, 7)
    assert options("--bema --bema-decay 0.9")["config"].decay == 0.9
    assert given["extra"] == {"slow": {"update_freq": 50}, "p": {"method": "power"}}
    assert (given["offload"], given["tune"], given["tune_examples"]) == ("all", False, 64)
    known = {*given, *vars(given["config"]), "enabled"}
    assert {field.name for field in fields(BEMASettings)} <= known


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--bema-update-freq 0", "update_freq"),
        ("--bema-lag nan", "lag"),
        ("--bema-extra a lag=1 --bema-extra a lag=2", "names a twice"),
        ("--bema-extra a speed=1", "not 'speed=1'"),
        ("--bema-extra a update-freq=1.5", "not 'update-freq=1.5'"),
        ("--bema-extra update-freq=5", "An average's name"),
    ],
)
def test_a_bad_setting_is_named(text, message):
    with pytest.raises(InputError, match=message):
        options(f"--bema {text}")


@pytest.mark.parametrize("found", ["0.16.1", "0.20.0rc0", "0.9.0"])
def test_an_earlier_megatron_is_told_what_to_install(found, monkeypatch):
    monkeypatch.setattr(entry.metadata, "version", lambda name: found)
    with pytest.raises(UnsupportedError, match=f"has {found}.*pip install 'megatron-core>=0.21"):
        entry.check_megatron()
