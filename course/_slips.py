"""Slips of the pen, which anybody makes in any formula. A student's copy lacks this file.

_mistakes.py lists what students misunderstand about each task. These few rules spoil every task
alike, one place at a time, so that the grader can name a slip that nobody has listed.
"""

import inspect
import re
from collections.abc import Callable, Iterator

SLIPS = {  # a cause, which follows "That is what happens if" -> a pattern, and what replaces it
    "a sum stands where a mean belongs": (r"\.mean\(", ".sum("),
    "a mean stands where a sum belongs": (r"\.sum\(", ".mean("),
    "the first view stands in a place where the second belongs": (r"\b([xzp])2\b", r"\g<1>1"),
    "the second view stands in a place where the first belongs": (r"\b([xzp])1\b", r"\g<1>2"),
    "every network gets what is meant for network 0": (r"([\[(])i\b", r"\g<1>0"),
    "an operation runs along the first axis, and should not": (r"dim=-?1\b", "dim=0"),
    "an operation that belongs on the first axis runs along another": (r"dim=0", "dim=-1"),
    "a number stands where 1 minus that number belongs": (r"\b1 - (?=[a-z]+\b[^(])", ""),
    "a term is added that should be subtracted": (r" - |(?<=return )-", " + "),
    "a term is subtracted that should be added": (r" \+ ", " - "),
    "it multiplies where it should divide": (r" / ", " * "),
    "a factor of 2, or of one half, is missing": (r"\b2 \* | / 2\b", ""),
    "a count is not wrapped round, as % would do": (r" % \w+", ""),
}


def slips_in(source: str, function: Callable) -> Iterator[tuple[str, str]]:
    """Each cause, with the file's source after that slip. It hits one place, or a whole line."""
    lines = source.splitlines()
    numbers = {number for *_, number in inspect.unwrap(function).__code__.co_lines() if number}
    for number in sorted(numbers):
        code = lines[number - 1].partition("#")[0]
        for cause, (pattern, replacement) in SLIPS.items():
            places = re.finditer(pattern, code)
            spoiled = {code[: p.start()] + p.expand(replacement) + code[p.end() :] for p in places}
            spoiled.add(re.sub(pattern, replacement, code))
            for line in sorted(spoiled - {code}):
                yield cause, "\n".join([*lines[: number - 1], line, *lines[number:]])
