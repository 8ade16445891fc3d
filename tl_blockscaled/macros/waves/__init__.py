"""Runs `BlockMma` on operands that the threads stage themselves, and decode on the way if they must."""
