"""What a tensor's name says of its layer. A file does not record the classes of modules."""

import re

_NO_PROJECTION = re.compile(
    r"emb|norm|relative_attention_bias"
    r"|(^|\.)(wte|wpe|shared|lm_head|router|gate|shared_expert_gate|classifier|score)\.weight$|^output\.weight$"
)


def is_projection(name: str) -> bool:
    """Whether a matrix of this name is a linear layer's, and neither an output head nor a router."""
    return name.endswith(".weight") and not _NO_PROJECTION.search(name)
