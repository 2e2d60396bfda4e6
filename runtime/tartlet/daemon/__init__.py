"""The front door and the supervisor. It runs no guest code."""
