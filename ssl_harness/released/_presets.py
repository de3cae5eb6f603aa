"""Release 1.2 kept two parts of a preset in tables of their own. These views of them still work."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from ..options.presets import _RECORDS, PRESETS, Preset, _preset


class _Column(MutableMapping):
    def __init__(self, part: str) -> None:
        self.part = part

    def __getitem__(self, name: str) -> Any:
        return getattr(_preset(name), self.part)

    def __setitem__(self, name: str, value: Any) -> None:
        """A program may fill this table before it adds the row to PRESETS."""
        row = PRESETS.get(name)
        if not isinstance(row, Preset):
            row = _RECORDS.setdefault(name, Preset({}, works_offline=name.startswith("quick")))
        setattr(row, self.part, value)

    def __delitem__(self, name: str) -> None:
        self[name] = getattr(Preset({}), self.part)

    def __iter__(self) -> Iterator[str]:
        return iter(PRESETS)

    def __len__(self) -> int:
        return len(PRESETS)


PROGRAMMES, FROM_IMAGENET = _Column("experiments"), _Column("from_imagenet")
