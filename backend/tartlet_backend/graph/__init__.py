"""Hooks as data: their graphs, the checker, and the limits. Workers and backends share this."""
