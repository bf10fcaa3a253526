import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scale_bema import BEMAConfig
from scale_bema.errors import InputError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"update_freq": 0}, "update_freq must be at least 1"),
        ({"update_freq": -2}, "update_freq cannot be negative"),
        ({"update_freq": 2.5}, "update_freq counts steps"),
        ({"update_freq": True}, "update_freq must be a finite number"),
        ({"update_after": "3"}, "update_after must be a finite number"),
        ({"ema_power": math.nan}, "ema_power must be a finite number"),
        ({"lag": math.inf}, "lag must be a finite number"),
        ({"ema_power": -0.5}, "ema_power cannot be negative"),
        ({"bias_power": -1}, "0 is the strongest correction"),
        ({"gamma": -1}, "gamma cannot be negative"),
        ({"lag": -1}, "lag cannot be negative"),
        ({"multiplier": -1}, "multiplier cannot be negative"),
        ({"min_ema_multiplier": 1.01}, "cannot exceed 1"),
        ({"lag": 0, "multiplier": 0.1, "update_freq": 9}, "β would exceed 1"),
        ({"lag": 0, "multiplier": 0, "ema_power": 0}, "α would be infinite"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        BEMAConfig(**settings)


def test_other_kinds_of_number_become_plain_ones():
    config = BEMAConfig(update_freq=np.int64(5), update_after=2.0, ema_power=np.float32(0.5))
    assert [type(config.update_freq), type(config.update_after)] == [int, int]
    assert config == BEMAConfig(update_freq=5, update_after=2)


@given(st.integers(1, 5), st.floats(0, 3), st.floats(0, 2), st.floats(0, 2), st.integers(0, 10**9))
def test_beta_is_a_weight_in_every_accepted_config(update_freq, ema_power, lag, multiplier, later):
    try:
        config = BEMAConfig(update_freq, ema_power, lag=lag, multiplier=multiplier)
    except InputError:
        assert lag + multiplier * update_freq < 1
    else:
        assert 0 < config.beta(update_freq + later) <= 1


def test_importing_the_package_imports_no_framework():
    script = "import sys, scale_bema; scale_bema.BEMAConfig(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "deepspeed", "megatron", "transformers"} & set(modules)
