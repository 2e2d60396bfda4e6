"""All that touches Wasmtime and its C API."""
