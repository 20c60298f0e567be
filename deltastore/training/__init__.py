"""Checkpointing a model while it trains, on one rank or many."""
