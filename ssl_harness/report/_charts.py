"""The figures that an experiment can ask for. Each is drawn from its saved findings."""

from ._curve_plots import entropy, leakage, reliability, training
from ._posterior_plot import posterior
from ._score_plots import distances, diversity, ensemble_size, labels, probes
from .tables import Row, select

FIGURES = {  # how to draw it, and its title
    "training": (training, "Loss and step size"),
    "ensemble-size": (ensemble_size, "Accuracy and NLL against ensemble size"),
    "probes": (probes, "Accuracy against the number of labels"),
    "labels": (labels, "Accuracy and NLL against the share of labels"),
    "entropy": (entropy, "Entropy in and out of distribution"),
    "reliability": (reliability, "Reliability"),
    "distances": (distances, "Fréchet distances against their noise floor"),
    "posterior": (posterior, "Where each sample puts a few images"),
    "diversity": (diversity, "Diversity against accuracy"),
    "leakage": (leakage, "The membership test"),
}


def has_data(kind: str, rows: list[Row], curves: list[Row]) -> bool:
    """Random has no training curve, and a single sample has no others to differ from."""
    needs = {
        "probes": select(rows, metric="probe_accuracy") and select(curves, kind="labels"),
        "training": any(curve.get("loss") for curve in curves),
        "posterior": select(curves, kind="posterior"),
        "diversity": select(rows, metric="cka"),
    }
    return bool(needs.get(kind, True))
