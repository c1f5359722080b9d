"""Finds datasets and answers questions from their Parquet indexes."""
