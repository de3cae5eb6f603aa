"""The report as Markdown and as HTML, and its captions. All that it is given stays text."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jinja2 import Environment

from .tables import one_line

# Both templates go through the blocks of a `Page`. Each is a kind, and its parts a and b.
MARKDOWN = """\
{% for kind, a, b in blocks %}
{% if kind == "h" %}{{ "#" * a }} {{ b | md }}
{% elif kind == "p" %}{% if a %}**{{ a }}** {% endif %}{{ b | md }}
{% elif kind == "list" %}{% for item in a %}- {{ item | md }}
{% endfor %}
{% elif kind == "table" %}{% for line in a %}| {{ line | map("md") | join(" | ") }} |
{% if loop.first %}| --- |{{ " ---: |" * (line | length - 1) }}
{% endif %}{% endfor %}
{% elif kind == "figure" %}![{{ b | md }}]({{ a }})
{% elif kind == "fold" %}<details><summary>{{ a }}</summary>
{% else %}</details>
{% endif %}

{% endfor %}
"""
HTML = """\
<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Bayesiam report</title><style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em;
       color: #222; background: white }
h2, img, details { margin-top: 2em }
img { max-width: 100% }
table { display: block; overflow-x: auto; border-collapse: collapse; font-size: 14px }
th, td { padding: 0.2em 0.7em; border-bottom: 1px solid #ddd; text-align: right; white-space: pre }
th:first-child, td:first-child { text-align: left }
</style></head><body>
{% for kind, a, b in blocks %}
{% if kind == "h" %}<h{{ a }}>{{ b }}</h{{ a }}>
{% elif kind == "p" %}<p>{% if a %}<b>{{ a }}</b> {% endif %}{{ b }}</p>
{% elif kind == "list" %}<ul>{% for item in a %}<li>{{ item }}</li>{% endfor %}</ul>
{% elif kind == "table" %}<table>{% for line in a %}{% set tag = "th" if loop.first else "td" %}
<tr>{% for cell in line %}<{{ tag }}>{{ cell }}</{{ tag }}>{% endfor %}</tr>
{% endfor %}</table>
{% elif kind == "figure" and a not in pictures %}<img alt="{{ b }}" src="{{ a }}">
{% elif kind == "figure" %}<img alt="{{ b }}" src="data:image/png;base64,{{ pictures[a] }}">
{% elif kind == "fold" %}<details><summary>{{ a }}</summary>
{% else %}</details>
{% endif %}
{% endfor %}
</body></html>
"""
EXPORT_TITLES = {  # of the figures that show the exported job
    "neighbours": "What was learned: nearest neighbours on {data}",
    "pairs": "Augmented pairs: {pretrain_data}",
    "certainty": "The most and least certain images: {name}, seed {seed}, on {data}",
}
LOOK_FOR = {
    "neighbours": "The top row shows test images. Under each are the training images whose "
    "features lie nearest to it. A green frame marks a neighbour of the same class, although "
    "pre-training never saw a class. Do the neighbours share only colours, or also the subject?",
    "probes": "On the left the encoder is frozen, and only a linear classifier learns from the "
    "labels. That is called a probe. On the right the whole network learns from them, and a star "
    "is the average of a method's samples. The untrained baseline is gray, if it has run. Only "
    "the gain above it comes from pre-training.",
    "folds": "Each network is frozen, and a linear classifier learns from the labels of its "
    "training folds. Only the gain above the gray line comes from pre-training. CrossSiam can win "
    "back only what holding a fold out costs, and in a short run that is little. "
    "course/cross_teaching.py shows a case in which it is much.",
    "diversity": "An ensemble gains only if its members differ. Each line runs from the members' "
    "mean accuracy up to their ensemble's, so its length is the gain. Further to the right, the "
    "members differ more. CKA is 1 if two encoders' features are alike, so the axis shows 1 − "
    "CKA.",
    "training": "A sampler's step size falls and restarts in cycles, and the ends of its last "
    "cycles are the samples. Where it adds noise, the plot is shaded. Does the loss jump at a "
    "restart, and does the noise raise it?",
    "thermometers": "The temperature T sets how much noise the sampler adds, in the shaded part. "
    "The two lines estimate T, one from the momentum and one from the weights. The first should "
    "soon reach it. The second tells you less: in a layer that is followed by BatchNorm, it only "
    "reflects the weights' norm, which changes no prediction.",
    "entropy": "Each image gets a score for how foreign it looks, and each row is a histogram of "
    "one set's scores. The foreign (OOD) images should lie to the right of the test images. The "
    "AUROC is the chance, in %, that a foreign image scores higher than a test image, so 50 is "
    "guessing. The entropy is the classifier's doubt about the class. The mutual information is "
    "the part of that doubt that comes from the members' disagreement. The distance is from an "
    "image's features to those of its fifth-nearest training image.",
    "leakage": "Each dot is an image. Training on an image makes the embeddings of its random "
    "crops agree, which moves it to the right. A network never trains on its validation fold, so "
    "those dots should lie with the unseen images. If they have moved right, they have leaked. "
    "ParaSiam cannot leak, so it shows what chance looks like.",
    "ensemble-size": "If averaging helps, the accuracy rises as members are added, and the "
    "negative log likelihood (NLL) falls. With several seeds, error bars show whether the change "
    "is more than luck.",
    "labels": "Pre-training should matter most where labels are few, so look at the gaps on the "
    "left. Solid lines are ensembles. The NLL is the negative log likelihood, and lower is "
    "better.",
    "reliability": "A classifier is calibrated if it is right as often as it claims to be. Its "
    "dots then lie on the diagonal. Below the diagonal it is too sure, and above it too modest.",
    "distances": "The Fréchet distance says how far apart two sets of features lie. Even two "
    "sets of the same kind lie a little apart by chance, which the gray bars show. Only what "
    "rises above a gray bar is a real difference.",
    "pairs": "A view is a random crop with changed colours. Pre-training learns to ignore "
    "whatever differs between two views of an image. So check that each view still shows what "
    "makes the image one of its class.",
    "certainty": "Each image has the predicted class and its probability. Look for images that "
    "are certain and wrong, and for foreign (OOD) images that are taken for a class.",
}


def escape(text: str) -> str:
    """A name stays text in Markdown: no markup, no HTML, no mathematics, no new cell."""
    text = re.sub(r"[\\`*_\[\]|$~#]", r"\\\g<0>", one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


class Page:
    def __init__(self) -> None:
        self.blocks: list[tuple[str, Any, Any]] = []

    def heading(self, text: str, level: int = 2) -> None:
        self.blocks.append(("h", level, text))

    def paragraph(self, text: str, bold_start: str = "") -> None:
        self.blocks.append(("p", bold_start, text))

    def bullets(self, items: list[str]) -> None:
        self.blocks.append(("list", items, ""))

    def table(self, cells: list[list[str]]) -> None:
        self.blocks.append(("table", cells, ""))

    def figure(self, path: str, title: str) -> None:
        self.blocks.append(("figure", path, title))

    @contextmanager
    def folded(self, title: str) -> Iterator[None]:
        self.blocks.append(("fold", title, ""))
        yield
        self.blocks.append(("end", "", ""))

    def files(self, embedded: dict[str, bytes]) -> dict[str, bytes]:
        """Markdown points to the figures. The HTML holds those given, so it can be sent alone."""
        pictures = {path: base64.b64encode(png).decode() for path, png in embedded.items()}
        files = {}
        for name, template in ("report.md", MARKDOWN), ("report.html", HTML):
            jinja = Environment(autoescape=template is HTML, trim_blocks=True)
            jinja.filters["md"] = escape
            text = jinja.from_string(template).render(blocks=self.blocks, pictures=pictures)
            files[name] = text.encode(errors="replace")
        return files
