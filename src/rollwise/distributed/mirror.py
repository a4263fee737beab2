"""Copies of some of rank 0's segments on another rank. Each is sent once, and goes by a number after that."""

import dataclasses
from typing import Any

from rollwise.data.image_processor import ImageProcessor
from rollwise.tree import ProgramEpisode, Segment

_FIELDS = ("tokens", "author", "logprobs", "temperature", "version", "origin")

Payload = list[tuple[int, int | None, dict[str, Any]]]  # a segment's number, its parent's, and its fields


class Sender:
    def __init__(self) -> None:
        self.numbers: dict[Segment, int] = {}
        self._payload: Payload = []

    def send(self, segment: Segment) -> int:
        """Its number. What the other side lacks of its history goes into the next payload."""
        for own in segment.history():
            if own not in self.numbers:
                fields = {name: getattr(own, name) for name in _FIELDS}
                if own.images:  # each rank has its own processor
                    fields["images"] = dataclasses.replace(own.images, image_processor=None)
                if own.episode and own.is_leaf:  # it is the last of them to be sent
                    fields["earlier"] = [self.numbers[turn] for turn in own.turns()[:-1]]
                self._payload.append((self.enrol(own), self.numbers[own.parent] if own.parent else None, fields))
        return self.numbers[segment]

    def enrol(self, segment: Segment) -> int:
        """Number a segment that the other side makes for itself."""
        return self.numbers.setdefault(segment, len(self.numbers))

    def take(self) -> Payload:
        payload = self._payload
        self._payload = []
        return payload


def unpack(
    payload: Payload, segments: dict[int, Segment], image_processor: ImageProcessor | None
) -> dict[int, Segment]:
    for number, parent, fields in payload:
        own = {name: value for name, value in fields.items() if name != "earlier"}
        segments[number] = segment = Segment(parent=None if parent is None else segments[parent], **own)
        if "earlier" in fields:
            ProgramEpisode([*(segments[turn] for turn in fields["earlier"]), segment])
        segment.images = segment.images and dataclasses.replace(segment.images, image_processor=image_processor)
    return segments
