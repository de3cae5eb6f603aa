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
LOOK_FOR = {
    "neighbours": "Under each test image are the training images whose features lie "
    "nearest to it. A green frame marks its own class, which pre-training was never told. Look at "
    "whether the neighbours share only its colours, or also what it shows.",
    "probes": "On the left the encoder is frozen, and only a linear head learns from the labels. "
    "On the right the whole network does. Gray is the same encoder without this run's "
    "pre-training, so only a gap above gray is due to that.",
    "diversity": "Members that differ usefully lie far to the right and still high up. Each line "
    "runs from the members' mean accuracy to that of their ensemble, so its length is what "
    "averaging gains. Independent runs show how far apart encoders can lie.",
    "training": "The step size restarts in every cycle, and a sample is kept at a cycle's end. "
    "Look at whether the loss jumps at a restart, and whether it rises in the shaded part, where "
    "a sampler adds noise.",
    "thermometers": "If the chain sampled its posterior, both lines would lie at T in the shaded "
    "part. The momentum soon gets there. Weights that "
    "stay far below T are those of an optimiser with a little noise, and no posterior samples.",
    "entropy": "A classifier that notices foreign images moves them to the right of the test "
    "images. The AUROC is the chance that a foreign image lies to the right of a test image, and "
    "50 is guessing. Mutual information counts only the members' disagreement, and the distance "
    "only how far the features lie from the training images'.",
    "leakage": "Each dot is an image. A network makes the views of an image agree by training on "
    "it, so look at whether the validation fold lies with the unseen images, or has moved towards "
    "the training images. ParaSiam has no path to its validation fold, so it shows chance.",
    "ensemble-size": "Look at whether accuracy rises and NLL falls as members are added, and "
    "whether that is more than the error bars, which need several seeds.",
    "labels": "Pre-training should matter most where labels are few, so look at the gaps on the "
    "left. Solid lines are ensembles.",
    "reliability": "A calibrated classifier lies on the diagonal. Dots below it are too sure of "
    "themselves, and dots above it too modest.",
    "distances": "Compare each bar with the gray one beside it, which is what chance gives. Only "
    "the part above that floor is a distance between the two sets.",
    "pairs": "Pre-training learns to ignore whatever differs between two views. Check that each "
    "view still shows what makes the image one of its class.",
    "certainty": "Each image has the predicted class and its probability. Look for images that "
    "are certain and wrong, and for foreign images that are taken for a class.",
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
