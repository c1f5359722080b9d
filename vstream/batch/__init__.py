"""Read samples in, batches out: decoding, the user's maps, stand-ins and collation."""
