"""The rows of the leaderboard: by name, a function from a `Trained` to its explainer."""

import captum_gpex as cg
from benchmarks import peers
from captum_gpex.kernels import NTK


def tracking(kernel):
    return lambda t: cg.TrackingRepresenter(t.model, t.train_set, t.tracker, kernel=kernel)


def tracking_at(checkpoint):
    return lambda t: tracking(NTK(checkpoints=[t.checkpoints[checkpoint]]))(t)


def final(explainer, **options):
    return lambda t: explainer(t.model, t.train_set, **options)


TRACKED, FINAL = "recommended, tracker", "recommended, final model"
RECOMMENDED = {
    TRACKED: lambda t: cg.recommended(t.model, t.train_set, tracker=t.tracker),
    FINAL: lambda t: cg.recommended(t.model, t.train_set),
}
PEERS = {
    "Captum TracInCP": peers.captum_tracin,
    "kronfluence EK-FAC": peers.kronfluence_ekfac,
    "dattri TRAK": peers.dattri_trak,
    "dattri representer points": peers.dattri_representers,
}
PAPER = {
    "surrogate × tangent": final(cg.SurrogateDerivative, kernel="ntk", l2=0.02),
    "target × tangent": final(cg.TargetDerivative, kernel="ntk"),
    "tracking × tangent": tracking("ntk"),
    "tracking × last layer": tracking("last_layer"),
    "tracking × initial tangent": tracking_at(0),
    "tracking × middle tangent": tracking_at(3),
    "tracking × influence": tracking("influence"),
    "influence functions": final(cg.TargetDerivative, kernel="influence"),
    "representer points": final(cg.SurrogateDerivative, kernel="last_layer", l2=0.02),
}
LIGHTER = {
    f"recommended, replicas={count}": final(cg.recommended, replicas=count) for count in (4, 0)
}
ENTRANTS = {**RECOMMENDED, **PEERS, **PAPER}

EXPERIMENTS = {
    "I: importances": ["surrogate × tangent", "target × tangent", "tracking × tangent"],
    "II: kernels": [name for name in PAPER if name.startswith("tracking")],
    "III: methods": [
        *("tracking × tangent", "Captum TracInCP", "influence functions", "representer points")
    ],
}
