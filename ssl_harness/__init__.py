"""Plain training around the idea files: modules and tensors in, modules and tensors out.

    from ssl_harness import load_images, two_views, finetune, probe, predict

docs/python.md runs both papers with these. The files beside this one hold them. The folders are
the command line's machinery, which a reader of the papers need not open.
"""

from . import released
from .data._shipped import load_samples
from .data.loading import load_images, load_unlabelled
from .data.model import load_model
from .data.weights import load_encoder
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

released.install()
