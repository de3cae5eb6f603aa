"""The parts of the report, each as Markdown and as HTML. All that they are given stays text."""

import base64
import html
from collections.abc import Iterable, Sequence

from .tables import Table, escape, one_line

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em;
       color: #222; background: white }
h2, img, details { margin-top: 2em }
img { max-width: 100% }
table { display: block; overflow-x: auto; border-collapse: collapse; font-size: 14px }
th, td { padding: 0.2em 0.7em; border-bottom: 1px solid #ddd; text-align: right; white-space: pre }
th:first-child, td:first-child { text-align: left }
"""


class Block(str):
    """Markdown, which carries the same as HTML."""

    html: str


def block(markdown: str, as_html: str) -> Block:
    made = Block(markdown)
    made.html = as_html
    return made


def tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(one_line(text))}</{name}>"


def heading(text: str, level: int = 2) -> Block:
    return block(f"{'#' * level} {escape(text)}", tag(f"h{level}", text))


def paragraph(text: str, lead: str = "") -> Block:
    """`lead` comes first, in bold."""
    if not lead:
        return block(escape(text), tag("p", text))
    return block(f"**{lead}** {escape(text)}", f"<p>{tag('b', lead)} {tag('span', text)}</p>")


def bullets(items: Sequence[str]) -> Block:
    as_html = "".join(tag("li", item) for item in items)
    return block("\n".join(f"- {escape(item)}" for item in items), f"<ul>{as_html}</ul>")


def table(content: Table) -> Block:
    lines = [
        "<tr>" + "".join(tag("td" if number else "th", cell) for cell in line) + "</tr>\n"
        for number, line in enumerate(content.cells)
    ]
    return block(content.markdown(), f"<table>\n{''.join(lines)}</table>")


def picture(path: str, png: bytes, title: str) -> Block:
    """Markdown points to the file. The HTML holds the picture itself, so it can be sent alone."""
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    as_html = f'<img alt="{html.escape(one_line(title))}" src="{source}">'
    return block(f"![{escape(title)}]({path})", as_html)


def _folded(title: str, blocks: Iterable[Block]) -> Block:
    body, start = join(blocks), f"<details>{tag('summary', title)}"
    return block(f"{start}\n\n{body}\n\n</details>", f"{start}\n{body.html}\n</details>")


def join(blocks: Iterable[Block]) -> Block:
    blocks = list(blocks)
    return block("\n\n".join(blocks), "\n".join(part.html for part in blocks))


def document(title: str, body: Block) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"{tag('title', title)}<style>{STYLE}</style>"
    content = f"<head>{head}</head><body>\n{body.html}\n</body>"
    return f'<!doctype html>\n<html lang="en">{content}</html>\n'
