"""Runs `BlockMma` on Hopper, with weights as they are stored. `prepared` has the faster way."""
