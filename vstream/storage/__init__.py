"""Where bytes live. Nothing here knows of media, buckets or ranks."""
