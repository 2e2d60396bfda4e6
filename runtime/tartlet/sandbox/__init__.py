"""Runs guests: WebAssembly components on fibers, in worker processes."""
