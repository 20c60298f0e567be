"""Bytes: filesystems and their quirks, Zarr arrays, codecs. Never imports torch."""
