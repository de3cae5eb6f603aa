"""Cuts a week's lesson out of the two notebooks, so that each explanation is written once.

A cell belongs to the weeks that its tags name. A cell that shows a solution, or that gives away
the answer to a marked question, must have no tag.
"""

import json
from pathlib import Path
from typing import Any

from course.grader.tasks import TASKS

COURSE = Path(__file__).resolve().parent
OPENING = """# Week {number}: the lesson

Read this before you write any code. The pictures are already there, so you need not run anything.
Then [the hand-out]({week}.md) tells you what to write in `{week}.py`.

When the grader gives you full marks, run this notebook from the top. It then runs with **your**
functions. Until then, the cells that need them raise `NotImplementedError`. Your numbers will
differ by chance from those in the text, so a close result may fall the other way.
If you change your file while the notebook is open, restart its kernel."""
CLOSING = """## Your turn

Now open [the hand-out]({week}.md), and write {tasks} in `{week}.py`."""


def lesson_of(week: str) -> str:
    """The text of its .ipynb file."""
    cells = []
    for name in "bayesian-ssl", "crosssiam":
        notebook = json.loads((COURSE / f"{name}.ipynb").read_bytes())
        cells += [cell for cell in notebook["cells"] if week in cell["metadata"].get("tags", ())]
    for number, cell in enumerate((cell for cell in cells if cell["cell_type"] == "code"), 1):
        cell["execution_count"] = number

    tasks = ", ".join(f"`{task}`" for task in TASKS[week])
    opening = _text_cell("opening", OPENING.format(number=[*TASKS].index(week) + 1, week=week))
    closing = _text_cell("closing", CLOSING.format(week=week, tasks=tasks))
    notebook["cells"] = [opening, *cells, closing]
    return json.dumps(notebook, indent=1, ensure_ascii=False)


def _text_cell(name: str, text: str) -> dict[str, Any]:
    return {"cell_type": "markdown", "id": name, "metadata": {}, "source": text.splitlines(True)}
