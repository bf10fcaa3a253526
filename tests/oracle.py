"""The papers' averages in float64, on whole weights. Shares no code with the product."""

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
    method="bema",
    decay=None,
    alpha=None,
    gamma=None,
    shrink=0,
):
    """The weights after the last step. `trajectory[t]` maps names to arrays after t steps."""
    now = len(trajectory) - 1
    if "power" in (weights, method) and weights != "live" and now > update_after:
        return power(trajectory[update_after:], gamma, shrink)
    updates = range(update_after + update_freq, now + 1, update_freq)
    wanted = method if weights == "bema" else weights
    result = {}
    for name in trajectory[now]:
        theta = [np.asarray(step[name], dtype=np.float64) for step in trajectory]
        if weights == "live" or not updates:
            result[name] = theta[now]
            continue
        first = ema = twice = debiased = theta[update_after]
        for t in updates:
            clock = lag + multiplier * t
            beta = max(1 / clock**ema_power, min_ema_multiplier) if decay is None else 1 - decay
            ema = (1 - beta) * ema + beta * theta[t]
            twice = (1 - beta) * twice + beta * ema
            if wanted == "ouema":
                a = 1 / clock**bias_power
                debiased = (1 - beta) * debiased + beta * (theta[t] - a * first) / (1 - a)
        correction = 1 / (lag + multiplier * now) ** bias_power if alpha is None else alpha
        result[name] = {
            "bema": ema + correction * (theta[now] - first),
            "ema": ema,
            "ouema": debiased,
            "dema": 2 * ema - twice,
        }[wanted]
    return result


def power(trajectory, gamma, shrink=0):
    """As a weighted sum: each sampled step takes the integral of τ^γ since the sample before."""
    now, samples = len(trajectory) - 1, [0]
    for t in range(1, now + 1):
        if t == now or t - samples[-1] >= max(1, samples[-1] // 100):
            samples.append(t)
    shares = np.diff((np.array(samples) / now) ** (gamma + 1))
    result = {}
    for name in trajectory[now]:
        theta = np.array([np.asarray(trajectory[t][name], dtype=np.float64) for t in samples])
        result[name] = (1 - shrink) * np.tensordot(shares, theta[1:], 1) + shrink * theta[0]
    return result


def mix(trajectory, weights, *, gamma=17, update_after=0, **settings):
    """The mix that an export records: `weights` maps its ingredients' names to their weights."""
    own = trajectory[update_after:]

    def ema(past):
        return average(past, "ema", update_after=update_after, **settings)

    def wide():
        # The EMA of a weight that is 1 at the start and 0 ever after is the share of the start.
        share = ema([{"w": float(t == update_after)} for t in range(len(trajectory))])["w"]
        return {
            k: (v - share * np.asarray(own[0][k], dtype=np.float64)) / (1 - share)
            for k, v in ema(trajectory).items()
        }

    ingredients = {
        "live": lambda: own[-1],
        "initial": lambda: own[0],
        "power": lambda: power(own, gamma),
        "gamma=3.power": lambda: power(own, 3),
        "wide": wide,
    }
    parts = [(weight, ingredients[name]()) for name, weight in weights.items()]
    return {k: sum(w * np.asarray(part[k], dtype=np.float64) for w, part in parts) for k in own[-1]}
