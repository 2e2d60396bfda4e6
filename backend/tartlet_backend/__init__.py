"""The process that owns a model and its KV pages. Private: nothing here is a public API."""
