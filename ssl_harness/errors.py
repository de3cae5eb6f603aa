"""How a command fails: one message and an exit status, with no traceback for a user's mistake."""

import difflib
import io
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

KEPT = "Finished work is kept. The same command goes on, with --resume if the code is edited."
OUT_OF_MEMORY = (
    "out of memory. In training, lower --batch-size (--fold-batch-size for ParaSiam and CrossSiam, "
    "--finetune-batch-size in fine-tuning), --image-size or --train-limit. Finished work is kept."
)
SHORTAGE = (  # each allocator words it differently
    "out of memory|allocate memory|not enough memory|ALLOC_FAILED|Invalid buffer size|bad_alloc"
)


class UserError(Exception):
    """Something that the user can put right. The message says what, and how."""


class Refused(UserError, ValueError):
    """An input that would give a wrong answer, from the command line or from Python."""


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError | OSError) and re.search(SHORTAGE, str(error))
    return isinstance(error, MemoryError) or bool(said)


@contextmanager
def blamed_on(name: object, advice: str = "Repair or remove it.") -> Iterator[None]:
    """Any failure in the block is that file's fault. Readers raise errors of many kinds."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        raise UserError(f"cannot read {name} ({cause}). {advice}") from None


def some(names: Iterable[str], most: int = 3) -> str:
    names = [*dict.fromkeys(names)]
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that does not exist, with the nearest one that does."""
    names = {option.lower(): option for option in known}
    near = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f"Did you mean '{names[near[0]]}'?" if near else f"Known: {', '.join(names.values())}."
    return UserError(f"unknown {kind} '{name}'. {hint}")


class Terminated(KeyboardInterrupt):
    """SIGTERM, which is how `kill` and a cluster's scheduler ask a job to stop."""


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise Terminated

    with ExitStack() as afterwards:
        with suppress(ValueError):  # only the main thread may set a handler
            before = signal.signal(signal.SIGTERM, stop)
            afterwards.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield


@contextmanager
def clear_failures() -> Iterator[None]:
    """Exit with status 2 on a mistake or a lack of room, 130 on Ctrl-C and 143 on SIGTERM."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # any name must survive a cp1252 console
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with sigterm_as_ctrl_c():
            yield
        return
    except KeyboardInterrupt as stop:
        print(f"\nInterrupted. {KEPT}", file=sys.stderr)
        raise SystemExit(143 if isinstance(stop, Terminated) else 130) from None
    except UserError as error:
        message = str(error)
    except (OSError, MemoryError, RuntimeError) as error:
        if not (isinstance(error, OSError) or is_out_of_memory(error)):
            raise
        message = OUT_OF_MEMORY if is_out_of_memory(error) else f"{error}. {KEPT}"
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)
