"""The backend's own driver, with checks of what the engine reports."""

from tartlet_backend.check import driver


class Driver(driver.Driver):
    def __init__(self, engine):
        self.usage = {}
        super().__init__(engine)

    def finish(self, *ids):
        """Runs until nothing is left to do, and gives the results of these requests."""
        for _ in range(100_000):
            while not self.engine.inbox.empty():
                self.engine.inbox.get()()
            if not self.step() and self.engine.inbox.empty():
                assert all(self.results[id].done for id in ids)
                return [self.results[id] for id in ids]
        raise AssertionError("the engine makes no progress")

    def close(self):
        for run in list(self.connection.runs):
            self.send(close_run=run)
        self.finish()
        assert self.engine.status().pages.in_use == 0

    def _receive(self, results):
        if results:
            assert not any(self.results[progress.id].done for progress in results.progress)
            super()._receive(results)
            self.usage |= {usage.run: usage for usage in results.usage}
