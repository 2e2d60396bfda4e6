"""Puts the trace events of a run's descendants among its own."""

import json
import time

from tartlet.daemon.runs.records import Record
from tartlet.events import EVENT_OVERHEAD, OUTPUT_PER_TRACE


class ChildTraces:
    """Together they have as much room as the run's own trace."""

    def __init__(self, root: Record, output_mib: int) -> None:
        self._root = root
        self._room = (output_mib << 20) // OUTPUT_PER_TRACE

    def pass_on(self, child: Record, value: str) -> None:
        root = self._root
        has_ended = root.events[-1][0] in ("usage", "result", "error")
        if has_ended or self._room <= 0:
            return
        now = round(time.time() - root.started_at, 6)
        about = {"event": "child", "time": now, "run": child.id, "parent": child.parent}
        start = json.dumps(about | {"inferlet": child.inferlet})[:-1]
        self._room -= len(start) + len(value) + EVENT_OVERHEAD
        if self._room <= 0:
            value = json.dumps({"event": "full", "time": now})
        root.add("trace", f'{start}, "value": {value}}}')
