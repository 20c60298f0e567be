"""Versions, layers, reading, compaction, retention and checks. Never imports torch."""
