"""Which rows changed. Knows tensors and hooks, and nothing of models or stores."""
