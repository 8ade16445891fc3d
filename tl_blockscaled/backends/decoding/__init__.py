"""This backend decodes weights on their way to tensor cores that know no block scales."""
