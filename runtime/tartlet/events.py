"""What the workers, the daemon and its clients must agree on about a run's events."""

OUTPUT_PER_TRACE = 4  # A trace has a budget of its own: a quarter of --guest-output.
EVENT_OVERHEAD = 64  # What the daemon spends on keeping an event, besides its text.
NO_USAGE = {"computed_tokens": 0, "cached_tokens": 0, "generated_tokens": 0}
