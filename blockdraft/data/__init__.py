"""Prepared data: the answers of the target, their shards and features, and batches of them."""
