"""How a command fails: one message and an exit status, with no traceback for a user's mistake."""

import difflib
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

KEPT = "Finished work is kept, and the same command continues from the last epoch."
OUT_OF_MEMORY = (
    "out of memory. Lower --batch-size (--fold-batch-size for ParaSiam and CrossSiam, "
    "--finetune-batch-size in fine-tuning), --image-size or --train-limit. Finished work is kept."
)


class UserError(Exception):
    """Something that the user can put right. The message says what, and how."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that does not exist, with the nearest one that does."""
    names = {option.lower(): option for option in known}
    near = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f"Did you mean '{names[near[0]]}'?" if near else f"Known: {', '.join(names.values())}."
    return UserError(f"unknown {kind} '{name}'. {hint}")


@contextmanager
def clear_failures() -> Iterator[None]:
    """Exit with status 2 on a mistake or a lack of room, and with 130 on Ctrl-C."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # any name must survive a cp1252 console
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        yield
        return
    except KeyboardInterrupt:
        print(f"\nInterrupted. {KEPT}", file=sys.stderr)
        raise SystemExit(130) from None
    except UserError as error:
        message = str(error)
    except OSError as error:
        message = f"{error}. {KEPT}"
    except MemoryError:
        message = OUT_OF_MEMORY
    except RuntimeError as error:  # each of torch's allocators words it differently
        if not any(words in str(error) for words in ("out of memory", "allocate memory")):
            raise
        message = OUT_OF_MEMORY
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)
