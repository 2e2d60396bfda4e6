"""Gives each request the rows of a step that it has been granted."""

from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.shares import Division
from tartlet_backend.scheduler.step import Step


def fill_with_streams(step: Step) -> None:
    streams = step.admitted
    # Masks take time, so those with a grammar are added one by one.
    masked = [request for request in streams if request.has_grammar]
    free = [request for request in streams if not request.has_grammar] if masked else streams
    refused = step.add_newest_tokens(free)
    if masked or refused:
        spare = min(step.budget.tokens - len(streams), step.budget.beside_streams)
        _add_each(step, [(request, 1) for request in masked + refused], spare, refused)


def fill(step: Step, division: Division) -> None:
    plain = []
    others = []
    for request, tokens in division.grants:
        if tokens == 1 and request.is_plain and request.generation and request.launched:
            plain.append(request)
        else:
            others.append((request, tokens))
    refused = step.add_newest_tokens(plain)
    others[:0] = [(request, 1) for request in refused]
    # The limits on hooks and masks may still leave some out. They come first the next time.
    others.sort(key=lambda grant: -grant[0].sequence.standing.skipped if grant[1] else 1)
    _add_each(step, others, division.spare, refused)


def _add_each(
    step: Step, grants: list[tuple[Request, int]], spare: int, refused: list[Request]
) -> None:
    """What one doesn't use goes to the next. `refused` need not try the short way again."""
    tried = set(refused)
    to_come = sum(tokens > 0 for _, tokens in grants)
    for request, tokens in grants:
        to_come -= tokens > 0
        spare += tokens
        room = step.budget.readouts - step.readout_count
        if not spare or not room or request.constraints.out_of_time():
            continue
        before = step.token_count
        under_way = request.generation and request.launched and request not in tried
        if not under_way or step.add_newest_tokens([request]):
            step.add(request, spare, max(1, room - to_come))
        spare -= step.token_count - before
