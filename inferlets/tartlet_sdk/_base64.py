"""Bytes that are still in Base64, so that what an inferlet only passes on is never decoded."""

import binascii
from typing import NamedTuple


class Encoded(NamedTuple):
    """`size` bytes of what `text` holds, after the first `skip`, of which there are up to 2."""

    text: str
    skip: int
    size: int

    @staticmethod
    def within(text: str, start: int, end: int) -> "Encoded":
        """Of the bytes that `text` holds, those from `start` to `end`."""
        return Encoded(text[start // 3 * 4 : -(-end // 3) * 4], start % 3, end - start)

    def decode(self) -> bytes:
        return binascii.a2b_base64(self.text)[self.skip : self.skip + self.size]

    def alone(self) -> str:
        """The Base64 of these bytes and no others."""
        if self.skip:
            return encode(self.decode())
        if not (rest := self.size % 3):
            return self.text
        last = encode(binascii.a2b_base64(self.text[-4:])[:rest])
        return self.text if self.text.endswith(last) else self.text[:-4] + last


def encode(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode("ascii")


def join(parts: list[Encoded]) -> Encoded | None:
    """None unless each begins where the one before it ends, within a group of three bytes."""
    first, *others = parts
    texts = [first.text]
    size = first.size
    last_group = first.text[-4:]
    for part in others:
        if part.skip != (first.skip + size) % 3 or (part.skip and part.text[:4] != last_group):
            return None
        texts.append(part.text[4:] if part.skip else part.text)
        size += part.size
        last_group = part.text[-4:]
    return Encoded("".join(texts), first.skip, size)
