"""Index columns and options in, sample references out. No media, no shard reads, no torch."""
