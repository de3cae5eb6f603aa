"""What a user can ask for: flags, settings, presets, methods and experiments."""

from ..released import _first_presets  # noqa: F401  (it adds release 1.0's rows to PRESETS)
