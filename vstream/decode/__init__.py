"""Bytes in, pixels and tensors out. Nothing here knows of shards or ranks."""
