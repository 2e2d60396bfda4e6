"""Continue a text with one feature of a sparse autoencoder clamped (Templeton et al., 2024).

The features of a layer's output are the `k` largest of relu(encoder @ output + bias), as in Gao et
al., 2024. One is set to a value at every token, and all that the autoencoder misses stays. Give the
weights with `--args @FILE`. If the decoder's bias is subtracted first, fold that into `bias`. An
encoder of over 10 million numbers needs a larger --upload-size and --guest-memory.
"""

import base64
from typing import Annotated, Any

from tartlet_sdk import Array, Context, Hook, InvalidArgument, xp


def clamp(
    at: Any, encoder: Array, bias: Array, k: int, feature: int, direction: Array, to: float
) -> Any:
    features = xp.maximum(encoder @ at.hidden + bias, 0)
    least_active = xp.top_k(features, k)[0][-1]
    activation = xp.where(features[feature] >= least_active, features[feature], 0)
    at.record(activation=activation)
    return at.hidden + (to - activation) * direction


async def main(
    prompt: Annotated[str, "the text to continue"],
    layer: Annotated[int, "on whose output the autoencoder was trained, from 0"],
    encoder: Annotated[str, "a row for each feature, as Base64 of little-endian float32"],
    bias: Annotated[list[float], "a number for each feature"],
    feature: Annotated[int, "the one to clamp, from 0"],
    direction: Annotated[list[float], "that feature's row of the decoder"],
    to: Annotated[float, "the value that it gets"],
    k: Annotated[int, "how many features are active at once"] = 32,
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
) -> dict[str, Any]:
    if not 0 <= feature < len(bias):
        raise InvalidArgument(f"feature is {feature}, but must be from 0 to {len(bias) - 1:,}.")
    try:
        rows = Array(base64.b64decode(encoder, validate=True), (len(bias), len(direction)))
    except ValueError:
        raise InvalidArgument("the encoder must be Base64.") from None
    weights = {"encoder": rows, "bias": Array(bias), "direction": Array(direction)}
    hook = Hook.residual(layer, clamp, k=k, feature=feature, to=to, **weights)
    reply = await Context(hooks=[hook]).append(prompt).generate(max_tokens)
    return {"text": reply.text, "activations": [step.records["activation"] for step in reply.steps]}
