"""Holds what PyTorch calls. An op validates, chooses a kernel, caches it and launches it."""
