"""`vstream-pack`. Data flows: sources -> rows -> plan -> examine -> shard jobs -> publish."""
