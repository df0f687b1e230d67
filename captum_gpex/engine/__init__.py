"""Scores, ranks, caches and shards the terms of every explainer."""
