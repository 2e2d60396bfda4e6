"""Writing a hook: `Array`, `try_on`, scripted models, and how mistakes read."""

import math
import re

import numpy as np
import pytest

import tartlet.testing
from tartlet import TartletError
from tartlet_sdk import Array, Context, Hook, InvalidArgument, Sampler, xp

LOGITS = np.array([2.0, 1.0, -np.inf, -3.0], np.float32)


def test_an_array_is_made_of_lists_bytes_or_numpy_and_never_changes():
    numbers = np.arange(6).reshape(2, 3)
    for dtype in "float32", "int64", "bool":
        expected = numbers.astype(dtype)
        forms = (numbers.tolist(), None), (numbers, None), (expected.tobytes(), (2, -1))
        arrays = [Array(data, shape, dtype) for data, shape in forms]
        assert arrays[0] == arrays[1] == arrays[2] and len(set(arrays)) == 1
        array = arrays[0]
        assert (array.shape, array.dtype, array.tolist()) == ((2, 3), dtype, expected.tolist())
        assert array[-1][1] == expected[-1, 1] and array[::-1].tolist() == expected[::-1].tolist()
        assert [row.tolist() for row in array] == np.asarray(array).tolist()
    assert Array(1.5).tolist() == 1.5 and Array([]).shape == (0,)
    with pytest.raises(AttributeError, match="immutable"):
        array.shape = (6,)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Array([[1, 2], [3]]), "equally long"),
        (lambda: Array([[1], 2]), "equally deep"),
        (lambda: Array(["a"]), "can't hold"),
        (lambda: Array([1.5], dtype="int64"), "can't hold"),
        (lambda: Array(b"abc"), "3 bytes"),
        (lambda: Array([1, 2], (3,)), "2 elements"),
        (lambda: Array([1], dtype="float16"), "float32"),
        (lambda: Array([1]) + 1, "only within a hook"),
        (lambda: xp.exp(1), "only within a hook"),
        (lambda: Hook.residual(print, 3), "layer comes first"),
        (lambda: Hook.logits(3), "plain function"),
    ],
)
def test_wrong_use_outside_a_hook_names_its_cause(make, words):
    with pytest.raises(InvalidArgument, match=words):
        make()


def twice(at):
    yield at.logits
    yield at.logits


def late(at):
    yield at.logits
    return at.logits * 2


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda at: at.logits if at.index > 3 else None, "xp.where(condition"),
        (lambda at: max(at.logits[0], 1), "xp.where(condition"),
        (lambda at: math.exp(at.temperature), "functions of `xp`"),
        (lambda at: at.recent(at.index), "can't be a size"),
        (lambda at: at.logits[: at.index], "can't be a size"),
        (lambda at: at.logits + at.recent(3), "(4,) and (3,)"),
        (lambda at: at.logits[:2], "must have the shape (4,), not (2,)"),
        (lambda at: at.logits > 0, "this is a mask"),
        (lambda at: at.logits[at.logits > 0], "xp.where"),
        (lambda at: at.logits[0.5], "must be int64"),
        (lambda at: at.logits[2:2], "is empty"),
        (lambda at: at.logits @ [1, 2], "`.T` turns"),
        (lambda at: xp.where(at.logits, 1, 2), "Compare it"),
        (lambda at: xp.sort(at.logits), "xp has no `sort`"),
        (lambda at: at.logits.max(), "xp.max(x)"),
        (lambda at: at.probabilities, "logprobs"),
        (lambda at: at.hidden, "only a residual hook"),
        (lambda at: at.logits.__setitem__(0, 1), "can't be changed"),
        (lambda at: setattr(at, "logits", 1), "Return the new value"),
        (lambda at: at.stop(at.logits > 0), "xp.any"),
        (lambda at: at.record(a="text"), "no number"),
        (lambda at: xp.top_k(at.logits, 5), "from 1 to 4"),
        (lambda at: xp.sum(at.logits, axis=1), "1 axes"),
        (lambda at: at.layer(0), "try_on needs `layers[0]`"),
        (lambda at: np.exp(at.logits), "functions of `xp`"),
        (lambda at: np.max(at.logits), "functions of `xp`"),
        (lambda at: {1: 2}[at.token], "functions of `xp`"),
        (lambda at: xp.full((2, 3, 4), 1)[0, :, [1, 2]], "in steps"),
        (twice, "only once"),
        (late, "returns nothing"),
    ],
)
def test_a_mistake_names_the_users_line_and_the_way_out(function, words):
    with pytest.raises(InvalidArgument, match=re.escape(words)) as error:
        Hook.logits(function).try_on(logits=LOGITS)
    line = function.__code__.co_firstlineno + 2 * (function in (twice, late))
    assert str(error.value).startswith(f"{__file__}, line {line}, in the hook {function.__name__}")


def test_in_the_sandbox_a_mistake_names_the_line_of_the_file(client, tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "from tartlet_sdk import *\n"
        "def mine(at):\n"
        "    if at.index > 2:\n"
        "        return at.logits\n"
        "async def main(): Context(hooks=[Hook.logits(mine)])\n"
    )
    with pytest.raises(
        TartletError, match=r"^mine.py, line 3, in the hook mine: .*xp.where"
    ) as error:
        client.run(path)
    assert "if at.index > 2" in error.value.traceback


def test_try_on_gives_all_that_a_hook_does():
    table = np.arange(8).reshape(4, 2)

    def everything(at, scale):
        token, logprob = yield xp.full(4, 1) + at.unembed(at.layer(1) + at.embedding) * scale
        at.record(seen=at.recent(3), index=at.index, mu=at.past("mu", 2, 9.0)[0], logprob=logprob)
        at.stop(token == 1)
        at.feed(at.embed(token))

    hook = Hook.logits(everything, scale=0.5)
    given = {"embed": table, "unembed": table, "layers": {1: [1, 0]}, "embedding": [0, 1]}
    trial = hook.try_on(logits=LOGITS, tokens=[3, 2], past={"mu": [4, 5]}, drawn=1, **given)
    np.testing.assert_allclose(trial, [1.5, 3.5, -np.inf, 7.5])
    assert trial.records.pop("seen").tolist() == [-1, 3, 2] and trial.fed.tolist() == [2, 3]
    logprob = 3.5 - np.logaddexp.reduce([1.5, 3.5, 7.5])
    assert trial.stopped and trial.records == pytest.approx(
        {"index": 1, "mu": 4, "logprob": logprob}
    )
    other = hook.try_on(logits=LOGITS, **given)
    assert (other.token, other.stopped, other.records["mu"]) == (3, False, 9)

    assert hook.try_on(logits=LOGITS, temperature=0, **given).records["logprob"] == 0
    last = Hook.residual(-1, lambda at: at.layer(0)[np.array([-1, 0])] + at.layer(-2))
    assert last.try_on(hidden=[1, 2], layers={0: [3, 4], -2: [5, 5]}).hidden.tolist() == [9, 8]
    scale = Hook.residual(5, lambda at: at.hidden * at.token + at.layer(2))
    assert scale.try_on(hidden=[1, 2], token=3, layers={2: [1, 1]}).hidden.tolist() == [4, 7]
    with pytest.raises(InvalidArgument, match="NaN"):
        Hook.logits(lambda at: at.logits - xp.mean(at.logits)).try_on(logits=LOGITS)


def test_a_scripted_model_runs_logits_hooks():
    def no_repeat(at):
        at.record(count=at.past("count", 1, 0)[0] + 1)
        return xp.where(xp.arange(len(at.logits)) == at.token, -xp.inf, at.logits)

    async def main():
        context = Context(hooks=[Hook.logits(no_repeat)]).append("a")
        await context.save("a")
        reply = await (await Context.load("a")).generate(4, sampler=Sampler(0))
        for hook in Hook.residual(0, print), Hook.logits(lambda at: at.layer(0)):
            with pytest.raises(InvalidArgument, match="scripted model has no layers"):
                context.set_hooks([hook])
        return reply.text, [step.records["count"] for step in reply.steps]

    model = tartlet.testing.ScriptedModel(lambda text: {"a": 0.9, "b": 0.1})
    assert tartlet.testing.run(main, model).result == ["baba", [1, 2, 3, 4]]
