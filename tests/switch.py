"""Tests that take a sample of their cases take all of them under TL_BLOCKSCALED_TEST_ALL=1."""

import os

RUN_ALL = bool(os.environ.get("TL_BLOCKSCALED_TEST_ALL"))
