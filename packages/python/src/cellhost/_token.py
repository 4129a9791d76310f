"""A paused script as a string. The TypeScript package reads and writes the same format."""

import base64
import json
from dataclasses import dataclass

from ._errors import InvalidRequest
from ._result import Media

_FORMAT = "cellhost1"


@dataclass(frozen=True)
class Token:
    continuation: bytes
    asked: list[str]
    """The ids of the calls that were shown for approval."""
    text: str | None
    media: list[Media]

    def encode(self) -> str:
        media = [{"kind": each.kind, "url": each.url} for each in self.media]
        notes = json.dumps({"asked": self.asked, "text": self.text, "media": media}).encode()
        parts = (base64.urlsafe_b64encode(part).decode().rstrip("=") for part in (notes, self.continuation))
        return ".".join((_FORMAT, *parts))

    @staticmethod
    def decode(token: str) -> "Token":
        try:
            version, *parts = token.strip().removeprefix("\ufeff").split(".")
            if version != _FORMAT:
                raise ValueError(version)
            notes_json, continuation = (base64.urlsafe_b64decode(part + "==") for part in parts)
            notes = json.loads(notes_json)
            return Token(continuation, list(notes["asked"]), notes["text"], [Media(**each) for each in notes["media"]])
        except (KeyError, TypeError, ValueError):
            message = "this is not the token of a paused script, or it has been cut short"
            raise InvalidRequest(message, "INVALID_ARGUMENT", "BAD_CONTINUATION") from None
