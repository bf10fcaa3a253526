"""BEMA in float64 on whole weights, from the paper's formulas. Shares no code with the product."""

import numpy as np


def average(
    trajectory,
    weights="bema",
    *,
    update_freq=400,
    ema_power=0.5,
    bias_power=0.2,
    lag=10,
    update_after=0,
    multiplier=1.0,
    min_ema_multiplier=0.0,
):
    """The weights after the last step. `trajectory[t]` maps names to arrays after t steps."""
    now = len(trajectory) - 1
    updates = range(update_after + update_freq, now + 1, update_freq)
    result = {}
    for name in trajectory[now]:
        theta = [np.asarray(step[name], dtype=np.float64) for step in trajectory]
        if weights == "live" or not updates:
            result[name] = theta[now]
            continue
        ema = theta[update_after]
        for t in updates:
            beta = max(1 / (lag + multiplier * t) ** ema_power, min_ema_multiplier)
            ema = (1 - beta) * ema + beta * theta[t]
        alpha = 1 / (lag + multiplier * now) ** bias_power if weights == "bema" else 0
        result[name] = ema + alpha * (theta[now] - theta[update_after])
    return result
