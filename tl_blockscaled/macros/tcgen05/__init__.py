"""Runs `BlockMma` on SM100, whose tensor cores keep their scales and sums in tensor memory."""
