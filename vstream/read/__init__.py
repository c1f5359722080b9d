"""References in, verified bytes out: long forward reads, made ahead of need."""
