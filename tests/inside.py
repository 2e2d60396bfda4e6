"""Helpers for test code that runs inside the sandbox."""

from contextlib import contextmanager

from tartlet_sdk import TartletError


@contextmanager
def refused(kind, *words):
    try:
        yield
    except TartletError as error:
        assert error.kind == kind, f"{error.kind}: {error}"
        assert all(word in str(error) for word in words), str(error)
    else:
        raise AssertionError(f"expected {kind}")


def close(a, b, tolerance=1e-3):
    return len(a) == len(b) and all(abs(x - y) <= tolerance for x, y in zip(a, b, strict=True))
