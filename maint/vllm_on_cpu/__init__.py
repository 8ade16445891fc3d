"""Tests of the vLLM plug-in, which need vLLM. `maint/test_vllm` sets it up and runs them."""
