"""With this folder on PYTHONPATH, a backend sleeps for a GPU's step and computes nothing."""

import sys
import time
from types import SimpleNamespace

STEP_SECONDS = 0.0055  # About that of Llama-3-8B at 64 streams on an H200.

if sys.orig_argv[-1] == "tartlet_backend":
    from tartlet_backend.executor.model_executor import ModelExecutor
    from tartlet_backend.plan import StepPlan
    from tartlet_backend.plan.readouts import Details, Readings

    def launch(self: ModelExecutor, plan: StepPlan) -> SimpleNamespace:
        time.sleep(STEP_SECONDS)
        count = len(plan.readouts.rows)
        details = dict.fromkeys(plan.readouts.options, Details(0.0, [], [], [0.0], [], {}))
        readings = Readings([(1000, 0.0, 0.0)] * count, details)
        return SimpleNamespace(read_out=lambda masks: None, finish=lambda: readings)

    ModelExecutor.launch = launch
