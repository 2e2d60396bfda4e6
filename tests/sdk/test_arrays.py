"""Arrays in arguments, messages and results, in the sandbox and natively."""

import base64
import json
import struct
from itertools import permutations

import numpy as np
import pytest
import torch

import reference
from inside import refused
from tartlet import TartletError
from tartlet_sdk import Array, Context, Inferlet, emit, publish, receive, spawn, store, subscribe
from tartlet_sdk._base64 import Encoded
from tartlet_sdk._json import dumps

ODD = np.array([[np.nan, np.inf, -np.inf], [-0.0, 1e-45, 0.1]], "float32")


def form(dtype="float32", shape=(2,), data=b"\0" * 8, **more):
    text = base64.b64encode(data).decode() if isinstance(data, bytes) else data
    shape = list(shape) if isinstance(shape, tuple) else shape
    return {"$tartlet.array": {"dtype": dtype, "shape": shape, "data": text, **more}}


def assert_same(found, expected):
    assert type(found) is np.ndarray and found.flags.writeable
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def test_arrays_go_anywhere_and_come_back_bit_for_bit(guest):
    async def main(x: Array, nested: dict):
        emit({"shapes": [x.shape, nested["a"][1].shape], "row": x[1]})
        emit([(await receive())["m"]])
        return x, nested

    large = np.random.default_rng(0).random((300, 100), "float32")
    others = [np.array(-(2**63)), np.zeros((2, 0, 3), bool), np.array([True, False]), large]
    run = guest.launch(main, x=ODD, nested={"a": others, "b": "é"})
    run.send({"m": large})
    first, (second,) = run
    x, nested = run.result()
    assert first["shapes"] == [[2, 3], [2, 0, 3]] and nested["b"] == "é"
    pairs = zip([first["row"], second, x, *nested["a"]], [ODD[1], large, ODD, *others], strict=True)
    for found, expected in pairs:
        assert_same(found, expected)


def test_the_form_is_read_as_written_and_any_other_object_stays_a_dict(guest):
    async def main(good: list, bad: list):
        assert all(type(each) is dict for each in bad)
        return [each.tolist() for each in good], bad

    good = [
        form("float32", (2, 1), struct.pack("<2f", 1.5, -2)),
        form("int64", (), struct.pack("<q", 2**62 + 1)),
        form("bool", (3,), b"\1\0\1"),
    ]
    bad = [
        form() | {"other": 1},
        form(order="F"),
        {"$tartlet.array": None},
        {"$tartlet.array": {"dtype": "bool", "shape": [0]}},
        *(form(dtype) for dtype in ("float64", "float", None, ["bool"])),
        *(form(shape=shape) for shape in ((3,), (-1,), (-1, -2), (2.0,), (2, True), 2, None)),
        *(form(data=data) for data in ("AAAAAAAAAAA", "AAAA AAAAAAA=", "AAAAAAAAAAA==", "é", 5)),
        form("bool", (1,), b"\2"),
        form(shape=(0, 2**70), data=b""),
        form(shape=(1,) * 65, data=b"\0" * 4),
    ]
    assert guest(main, good=good, bad=bad) == [[[[1.5], [-2]], 2**62 + 1, [True, False, True]], bad]


def test_an_argument_becomes_what_its_parameter_asks_for(guest):
    async def main(
        a: Array, b: list[list[float]], c: float, d: list[Array], e: Array | None, f, g: str | Array
    ):
        assert (type(b), type(c), type(d), type(f), type(g)) == (list, float, list, Array, Array)
        return [a.dtype, a.tolist(), b, c, [row.tolist() for row in d], e.dtype]

    eye = np.eye(2, dtype="int8")
    args = {"a": [[1, 2]], "b": eye, "c": np.array(3), "d": eye, "e": [0.5], "f": eye, "g": eye}
    assert guest(main, **args) == ["int64", [[1, 2]], eye.tolist(), 3, eye.tolist(), "float32"]
    for wrong, message in [
        ({"a": form(shape=(3,))}, "must be an Array: its data has 8 bytes, and its shape needs 12"),
        ({"a": [[1], [2, 3]]}, "equally long"),
        ({"a": [1e39]}, "beyond the range of float32"),
        ({"a": "text"}, 'a is "text", but must be an Array'),
        ({"c": eye}, r"c is <Array of int64, with shape \(2, 2\)>, but must be a number"),
    ]:
        with pytest.raises(TartletError, match=message) as caught:
            guest(main, **args | wrong)
        assert caught.value.kind == "bad-arguments"


def test_arrays_reach_children_topics_and_the_store(guest):
    async def main(x: Array):
        source = (
            "from tartlet_sdk import *\n"
            "async def main(x: Array, context: Context):\n"
            "    emit([x[0]])\n"
            "    return {'x': x, 'sent': await receive()}\n"
        )
        with Context() as context:
            child = await spawn(Inferlet(source=source), x=x, context=context)
            await child.send(x[1])
            assert await child.receive() == [x[0]]
            assert await child.result() == {"x": x, "sent": x[1]}
        with subscribe("arrays") as topic:
            await publish("arrays", {"x": x})
            assert await topic.receive() == {"x": x}
        await store.set("array", [x])
        assert not await store.compare_and_set("array", [x[0]], 1)
        assert await store.compare_and_set("array", [x], Array(b"\0\7", dtype="bool"))
        kept = await store.get("array")
        await store.delete("array")
        return kept

    assert_same(guest(main, x=ODD), np.array([False, True]))


@pytest.mark.parametrize("width", [1, 2, 3, 5])
def test_rows_that_stay_in_base64_are_joined_and_sent_in_any_order(width):
    rows = np.random.default_rng(0).random((5, width), "float32")
    rows[3] = rows[1]
    text = base64.b64encode(rows.tobytes()).decode()
    for order in (order for count in (1, 2, 3, 5) for order in permutations(range(5), count)):
        parts = [Encoded.within(text, 4 * width * n, 4 * width * (n + 1)) for n in order]
        stacked = Array([Array(part) for part in parts])
        expected = rows[list(order)]
        assert json.loads(dumps(stacked, "")) == form(shape=expected.shape, data=expected.tobytes())
        assert stacked.tolist() == expected.tolist()


def test_embeddings_steering_and_states_as_arrays_are_those_of_transformers(guest, llama):
    async def main(vectors: Array, steering: Array):
        context = Context(steering={0: steering})
        for kind, wrong in [("(n, 64)", vectors[0]), ("NaN", Array([[float("nan")] * 64]))]:
            with refused("invalid-argument", kind):
                await context.forward(embeddings=wrong)
        with refused("invalid-argument", "steering vector"):
            Context(steering={0: vectors})
        options = {"hidden": -1, "arrays": True, "readouts": [0, 1]}
        found = await context.forward(embeddings=vectors[:2], **options)
        found += await context.forward(embeddings=list(vectors[2:]), **options)
        return Array([readout.hidden for readout in found])

    vectors = torch.randn(4, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    steering = torch.linspace(-1, 1, 64).bfloat16()
    model = reference.model(llama).model
    with model.layers[0].register_forward_hook(lambda _, __, out: out + steering), torch.no_grad():
        expected = model(inputs_embeds=vectors[None]).last_hidden_state[0]
    found = guest(main, vectors=vectors, steering=steering)
    np.testing.assert_allclose(found, expected, atol=1e-3)
