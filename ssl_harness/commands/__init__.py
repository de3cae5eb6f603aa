"""The commands that use what a run has left: `predict` and `compare`."""

from . import compare, predict

COMMANDS = {"predict": predict.main, "compare": compare.main}
