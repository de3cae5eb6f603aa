"""Plain training around the idea files: modules and tensors in, modules and tensors out.

    from ssl_harness import load_images, two_views, finetune, probe, predict

docs/python.md runs both papers with these. The files beside this one hold them. The folders hold
the command's plumbing, which docs/architecture.md describes:

    data/      from a name or a path to images; weights
    options/   flags, settings, presets and experiments
    work/      jobs, and the plain functions remembered under --out
    report/    tables, answers and figures
    export/    the classifier that a run exports, and `predict`
    commands/  the run, and `compare`
"""

from .data.sources import load_images, load_unlabelled
from .data.weights import load_encoder, load_samples
from .export.model import load_model
from .finetuning import choose_rate, finetune
from .networks import build_encoder, mlp
from .prediction import embed, predict
from .probing import probe
from .views import TwoViews as two_views
from .whitening import whiten

__all__ = [
    "build_encoder",
    "choose_rate",
    "embed",
    "finetune",
    "load_encoder",
    "load_images",
    "load_model",
    "load_samples",
    "load_unlabelled",
    "mlp",
    "predict",
    "probe",
    "two_views",
    "whiten",
]
