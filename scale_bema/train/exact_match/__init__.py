"""Exact match of generated answers on the held-out prompts."""
