"""The host's side of the interpreter's `bundles` interface."""

import asyncio
from base64 import b64encode

from tartlet.host.run import may_block
from tartlet.sandbox.bytecode import Bytecode
from tartlet.sandbox.unpacked import Unpacked

MAX_READ = 1 << 20  # So that a large file takes many time slices, and not one long one.
MAX_SOURCE = 8 << 20  # A larger module is compiled by the guest that imports it.


class Bundle:
    def __init__(self, files: Unpacked, bytecode: Bytecode) -> None:
        self._files = files
        self._bytecode = bytecode
        self.listing = files.listing

    def read(self, path: str, offset: int, count: int) -> str:
        if not (member := self._files.find(path)):
            return ""
        return b64encode(self._files.read(member, offset, min(count, MAX_READ))).decode()

    @may_block
    def code(self, path: str) -> str | asyncio.Future[str]:
        member = self._files.find(path)
        if not member or not member.key or member.size > MAX_SOURCE:
            return ""

        def source() -> str:
            return b64encode(self._files.read(member, 0, member.size)).decode()

        kept = self._bytecode.find(member.key)
        return kept or asyncio.ensure_future(self._bytecode.make(member.key, path, source))
