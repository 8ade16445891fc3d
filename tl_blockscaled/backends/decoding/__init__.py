"""This backend decodes 4-bit weights on their way to tensor cores that know no block scales."""
