"""Updates that Paddle made, and its settings as ours."""

import json

import boxps
from boxps import optim
from helpers import GOLDEN

RECORDED = json.loads((GOLDEN / "optimizer.json").read_text())


def rule_of(settings):
    common = {name: settings[name] for name in ("learning_rate", "weight_bounds")}
    if "initial_g2sum" in settings:
        kind = optim.AdaGrad if settings["rule"] == "SparseAdaGradSGDRule" else optim.StdAdaGrad
        return kind(**common, **{name: settings[name] for name in ("initial_g2sum", "show_scale")})
    if "ada_epsilon" in settings:
        return (optim.Adam if settings["rule"] == "SparseAdamSGDRule" else optim.SharedAdam)(
            **common,
            beta1=settings["beta1_decay_rate"],
            beta2=settings["beta2_decay_rate"],
            epsilon=settings["ada_epsilon"],
        )
    return optim.SGD(**common)


def config_of(settings):
    threshold = settings["embedx_threshold"]
    return boxps.Config(optimizer=rule_of(settings), embedx_threshold=threshold, initial_range=0)
