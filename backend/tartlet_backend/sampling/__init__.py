"""From logits to what guests asked for: samples, top tokens, log-probabilities."""
