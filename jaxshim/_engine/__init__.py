"""Applies and undoes patches. It knows nothing of shard_map."""
