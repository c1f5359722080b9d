"""Readers of the layouts that users have. Each gives rows, and opens no media."""
