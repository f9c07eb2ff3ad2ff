"""Noticing that a rank has failed, and telling the caller why."""
