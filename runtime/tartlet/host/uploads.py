"""A guest's array in a backend. The host keeps its bytes, to give them to the next backend."""

from tartlet.errors import invalid
from tartlet.host.link import Link
from tartlet.host.run import Run
from tartlet_backend.graph.hooks import start_digest
from tartlet_backend.graph.types import Type
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.endpoint import CHUNK_BYTES

OVERHEAD = 1024


class Upload:
    """The backend holds it for as long as anything here refers to this."""

    def __init__(self, run: Run, link: Link, type: Type) -> None:
        self._name: dict[str, int] = {}
        self._portion = run.allowance.take(type.nbytes + OVERHEAD)
        self._name = {"run": run.number_in(link), "id": next(link.ids)}
        self._hash = start_digest(type)
        self.link = link
        self.type = type
        self.data = bytearray()
        self.digest = ""  # Until it is whole.
        run.uploads.add(self)

    @staticmethod
    def of_backend(run: Run, link: Link, array: pb.Array) -> "Upload":
        """For one that a sequence there has now."""
        upload = Upload(run, link, Type(array.dtype, tuple(array.shape)))
        upload.data += array.data
        upload.digest = array.digest
        upload._send(b"", is_last=True)
        return upload

    def write(self, data: bytes) -> None:
        if (total := len(self.data) + len(data)) > self.type.nbytes:
            raise invalid(f"an array of {self.type} has {self.type.nbytes:,} bytes, not {total:,}.")
        if data:
            self.data += data
            self._hash.update(data)
            if total == self.type.nbytes:
                self.digest = self._hash.hexdigest()
            self._send(data, is_last=bool(self.digest))

    def restore(self, link: Link) -> None:
        for start in range(0, len(self.data), CHUNK_BYTES) if link is self.link else ():
            end = start + CHUNK_BYTES
            self._send(bytes(self.data[start:end]), is_last=end >= len(self.data))

    def __del__(self) -> None:
        if self._name:
            self.link.unused_arrays.append(self._name)

    def _send(self, data: bytes, is_last: bool) -> None:
        self.link.send_unused_arrays()  # They make room.
        dtype, shape = self.type
        part = pb.Array(dtype=dtype, shape=shape, data=data, digest=self.digest if is_last else "")
        self.link.send(put_array=self._name | {"array": part})
