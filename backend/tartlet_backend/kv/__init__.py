"""Pages and sequences: the bookkeeping of the KV cache, without its tensors."""
