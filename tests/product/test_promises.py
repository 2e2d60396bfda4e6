"""What was written or stored with a release works with this one. No file in tests/data may change,
but for added lines in surface.txt. The tests of each stored format open its sample there."""

import reference
import surface
from stack import TESTS

PROMISED = set((TESTS / "data/surface.txt").read_text().splitlines())


def test_nothing_has_left_the_public_surface():
    assert sorted(PROMISED - surface.listing()) == []


def test_nothing_has_become_public_unnoticed():
    assert sorted(surface.listing() - PROMISED) == []


def test_a_guest_that_was_compiled_for_the_first_release_runs(client, llama):
    """It is tests/guests/greedy.c, as it was then."""
    expected = reference.greedy(llama, reference.tokenizer(llama).encode("the quick dog"), 8)
    assert client.run(TESTS / "data/guest-1.wasm") == expected * 2
