"""Writes datasets: samples go into shards, and finished shards are published as one dataset."""
