"""The plumbing around the idea files: settings, data, training loops, saved runs, reports."""

from . import released

released.install()
