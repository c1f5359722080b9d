"""The stored form of a dataset: manifest, index and member names. See docs/format.md."""
