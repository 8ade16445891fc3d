"""Multiplies weights that are repacked into strips, which a lane decodes straight into its registers."""
