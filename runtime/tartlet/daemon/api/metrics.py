"""A daemon's figures, for Prometheus. Only an operator's key gets those with tenants' names."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from fastapi import Response
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tartlet.daemon.core import Daemon
from tartlet.daemon.supervisor.backend import counts
from tartlet_backend.protocol import backend_pb2 as pb

HISTOGRAMS = {
    "time_to_first_token_seconds": "From a generation's arrival in the backend to its first token.",
    "time_per_token_seconds": "The mean time between a generation's tokens.",
    "batch_tokens": "The tokens of a step.",
    "batch_sequences": "The sequences of a step.",
}


def exposition(families: Iterable[Metric]) -> Response:
    registry: Any = SimpleNamespace(collect=lambda: families)
    return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")


async def gather(daemon: Daemon, refused: Mapping[int, int], tenants: bool) -> list[Metric]:
    backends = daemon.backends
    answers = await asyncio.gather(*(each.measure(tenants=tenants) for each in backends.values()))
    statuses = {name: answer for name, answer in zip(backends, answers, strict=True) if answer}
    ready = {(name,): name in statuses for name in backends}
    restarts = {(name,): backend.backoff.deaths for name, backend in backends.items()}
    outcomes = {(state,): count for state, count in daemon.records.outcomes.items()}
    refusals = {(str(status),): count for status, count in refused.items()}
    cpu = await daemon.workers.cpu_seconds()
    return [
        _family("backend_up", "Whether the backend answers.", ["model"], ready),
        _family("backend_restarts_total", "Backends that were lost.", ["model"], restarts),
        _family("workers", "Workers that take runs.", [], {(): len(daemon.workers.usable)}),
        _family(
            "worker_restarts_total", "Workers that were lost.", [], {(): daemon.workers.deaths}
        ),
        _family("guest_cpu_seconds_total", "The CPU time of all guests.", [], {(): cpu}),
        _family("running_runs", "With children.", [], {(): len(daemon.records.running)}),
        _family("ended_runs_total", "Runs that have ended.", ["state"], outcomes),
        _family("refused_requests_total", "Requests that were refused.", ["status"], refusals),
        *_of_backends(statuses),
        *(_of_tenants(statuses) if tenants else ()),
    ]


def _of_backends(statuses: dict[str, pb.Status]) -> Iterator[Metric]:
    for name, help in {
        "pages": "KV pages of 16 tokens.",
        "states": "Of a model with recurrent layers.",
        "sequences": "A queued one has work, and was left out of the last step.",
    }.items():
        values = {
            (model, state): count
            for model, status in statuses.items()
            for state, count in counts(getattr(status, name)).items()
            if state != "total" and status.HasField(name)
        }
        yield _family(name, help, ["model", "state"], values)
    for name, help in {
        "computed_tokens": "Tokens that went through the model.",
        "cached_tokens": "Tokens that came from the prefix cache.",
    }.items():
        totals = {(model,): getattr(status, name) for model, status in statuses.items()}
        yield _family(f"{name}_total", help, ["model"], totals)
    for name, help in HISTOGRAMS.items():
        family = HistogramMetricFamily(f"tartlet_{name}", help, labels=["model"])
        for model, status in statuses.items():
            found = status.histograms[name]
            bounds = [*map(floatToGoString, found.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(found.counts), strict=True))
            family.add_metric([model], buckets, found.sum)
        yield family


def _of_tenants(statuses: dict[str, pb.Status]) -> Iterator[Metric]:
    labels = ["model", "tenant"]
    found = {(m, name): x for m, status in statuses.items() for name, x in status.tenants.items()}
    for name, help in {
        "computed_tokens": "A tenant's tokens that went through the model.",
        "cached_tokens": "A tenant's tokens that came from the prefix cache.",
        "waited_seconds": "The time of the steps that left out any of a tenant's work.",
    }.items():
        totals = {key: getattr(tenant, name) for key, tenant in found.items()}
        yield _family(f"tenant_{name}_total", help, labels, totals)
    for name, help in {"pages": "A tenant's KV pages.", "states": "A tenant's states."}.items():
        held = {
            (model, tenant_name, state): getattr(tenant, f"{name}_{state}")
            for (model, tenant_name), tenant in found.items()
            for state in ("in_use", "swapped")
            if statuses[model].HasField(name)
        }
        yield _family(f"tenant_{name}", help, [*labels, "state"], held)


def _family(name: str, help: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"tartlet_{name}", help, labels=labels)
    for names, value in values.items():
        family.add_metric(names, value)
    return family
