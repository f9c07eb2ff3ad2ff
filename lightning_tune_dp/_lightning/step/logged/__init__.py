"""Logged values and metric objects."""
