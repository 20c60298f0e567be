"""Weights from a store into a model that did not write them."""
