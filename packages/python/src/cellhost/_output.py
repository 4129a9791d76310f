"""Holds a run's output within its budget. The host applies the budget to each outcome, and a run may have many."""

from dataclasses import dataclass, field

from ._result import Media
from ._wire import cells

_CHARACTERS_PER_TOKEN = 4
_NOTICE_CHARACTERS = 500  # Room for the host's own notice, so that text that it has cut is not cut again.
_CUT = "\n[… output was cut here …]\n"


@dataclass
class Output:
    max_tokens: int
    text: str | None = None
    media: list[Media] = field(default_factory=list)

    def add(self, content: "cells.Content") -> str | Media:
        kind = content.WhichOneof("item")
        if kind not in ("image", "audio"):
            self._add_text(content.text)
            return content.text
        item = Media("image", content.image.url) if kind == "image" else Media("audio", content.audio.url)
        if not _is_well_formed(item):
            self._add_text("[left out: a data: URL that is malformed]")
        elif self.media and sum(500 + len(each.url) // 512 for each in (*self.media, item)) > self.max_tokens:
            self._add_text(f"[left out: {item.kind} beyond the output budget]")
        else:
            self.media.append(item)
        return item

    def _add_text(self, line: str) -> None:
        text = line if self.text is None else f"{self.text}\n{line}"
        half = (self.max_tokens * _CHARACTERS_PER_TOKEN + _NOTICE_CHARACTERS) // 2
        self.text = text if len(text) <= 2 * half else text[:half] + _CUT + text[-half:]


def _is_well_formed(item: Media) -> bool:
    try:
        return bool(item.data and item.media_type)
    except ValueError:
        return False
