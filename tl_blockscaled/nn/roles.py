"""Tells a layer's role from its name and its shape. One rule serves both a model in memory and a file."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum

Shapes = Mapping[str, Sequence[int]]


class Why(Enum):
    """Why a matrix is left unquantized, as a report puts it."""

    HEAD = "output heads and embeddings"
    CLASSIFIER = "classifiers, whose few outputs are the result itself"
    ROUTER = "routers, where a small error picks another expert"
    TOWER = "vision and audio towers and their projectors, which engines expect unquantized"
    DRAFT = "draft heads, which engines expect unquantized"
    ADAPTER = "adapters, which may yet be trained"
    READ = "layers whose weight the model reads itself"
    OWN_FORWARD = "layers with a forward of their own"
    NO_LINEAR = "matrices of no linear layer"
    UNUSED = "matrices that the config's model does not have"
    STACKED = "experts stacked in one tensor, in a form that Experts cannot hold"
    PART_EXPERTS = "experts of which only some projections were chosen"
    UNJUDGED = "experts, whose names the filter raised an error for"
    PART_BLOCK = "layers whose K is no whole number of blocks"


FUSED_LAYERS = (
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj"),
    ("query", "key", "value"),
    ("query_net", "key_net", "value_net"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("wq_a", "wkv", "wkv_a"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc1", "fc3"),
)
"""Siblings that serving engines join into one matrix, with one format and one tensor scale."""

_NAMES_SHOWN = 6
_FAMILY_OF = {leaf: family for family in FUSED_LAYERS for leaf in family}
_WRAPPED = re.compile(r"(\.(base_layer|original_module))+$")
"""PEFT puts a layer inside a module that takes its name."""

_INSIDE = {
    Why.ADAPTER: r"lora(_\w+|[AB])?|\w+_lora|adapters?(_\w+)?|\w+_adapter(_list)?"
    r"|modules_to_save|prompt_encoder",
    Why.DRAFT: r"mtp(_\w+)?|nextn|medusa_heads?|eagle(_module)?|draft(_heads?|_model)?",
    Why.TOWER: r"vision|visual|vpm|vqmodel|qformer|connector|aligner|(perceiver_)?resampler"
    r"|embed_(vision|audio)|(\w+_)?(vision|visual|image|video|audio|speech)_"
    r"(tower|model|encoder|backbone|tokenizer|projector|projection|adapter)"
    r"|(multi_modal|mm)_projector|modality_projection",
    Why.ROUTER: r"(\w+_)?routers?(_\w+)?|(\w+_)?(experts?|moe)_gate",
    Why.HEAD: r"\w*lm_heads?|embed_out",
}
"""Patterns for the names of modules in which every layer has that role."""
_ROLE_OF_MODULE = {why: re.compile(rf"(^|\.)({pattern})(\.|$)") for why, pattern in _INSIDE.items()}
_GATE = re.compile(r"(.*\.|)(gate|gating(_network)?)(\.\w+)?")
_EXPERT = re.compile(r"(.*?\.|)(\w*experts|switch_mlp)\.([^.]*)")
_NO_LINEAR = re.compile(r"emb|norm|relative_attention_bias|(^|\.)(wte|wpe|shared)$")
_TOKEN_EMBEDDINGS = ("tok_embeddings.weight", "token_embd.weight")
"""Meta's and GGUF's names, beside which the head is "output"."""


def left_by_name(layers: Shapes, tensors: Shapes) -> dict[str, Why]:
    """Says which of `layers`, each [N, K], are left by default. `tensors` has the whole model's shapes."""
    experts = _count_experts(tensors)
    has_output_head = any(name in tensors for name in _TOKEN_EMBEDDINGS)

    def role(name: str, n: int, k: int) -> Why | None:
        if why := next((why for why, module in _ROLE_OF_MODULE.items() if module.search(name)), None):
            return why
        parent, dot, leaf = name.rpartition(".")
        # A gate that is as wide as its input is a gated MLP's.
        if (gate := _GATE.fullmatch(name)) and (gate[1] in experts or (n < k and not gate[4])):
            return Why.ROUTER
        if experts.get(parent + dot) == n != k:
            return Why.ROUTER
        if leaf in ("classifier", "score"):
            return Why.CLASSIFIER
        return Why.HEAD if name == "output" and has_output_head else None

    return {name: why for name, shape in layers.items() if (why := role(_WRAPPED.sub("", name), *shape))}


def guess_from_name(layer: str) -> Why | None:
    """Says why a matrix in a file should be left, where the class of its module is not known."""
    if _NO_LINEAR.search(layer):
        return Why.NO_LINEAR
    return Why.READ if layer.endswith("mixer.dt_proj") else None


def unless_all(left: dict[str, Why], layers: Iterable[str]) -> dict[str, Why]:
    """Stops leaving a tower or a classifier if nothing else is there, since it is then the model itself."""
    for role in (Why.TOWER, Why.CLASSIFIER):
        if all(name in left for name in layers):
            left = {name: why for name, why in left.items() if why is not role}
    return left


def is_stacked(name: str, shape: Sequence[int]) -> bool:
    """Says whether a tensor holds the weights of several experts."""
    if name.endswith("bias") or "conv" in name:
        return False
    if _EXPERT.match(name):
        return len(shape) == 3 or (len(shape) == 2 and not name.endswith(".weight"))
    return len(shape) == 3 and shape[0] > 1 and min(shape[1:]) >= 16 and "emb" not in name


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        parent, _, leaf = _WRAPPED.sub("", name).rpartition(".")
        if family := _FAMILY_OF.get(leaf):
            groups[parent, family].append(name)
    return list(groups.values())


def is_whole_group(group: list[str]) -> bool:
    """Says whether a group has the first name of its family. RWKV has no `query`, and nothing fuses it."""
    leaves = [_WRAPPED.sub("", name).rpartition(".")[2] for name in group]
    return _FAMILY_OF[leaves[0]][0] in leaves


def any_number(name: str) -> str:
    """Turns "model.layers.3.mlp" into "model.layers.*.mlp"."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def describe(left: Mapping[str, Why]) -> list[str]:
    """Gives a line for each reason, with some names of the layers that it applies to."""
    lines = []
    for why in Why:
        if names := [name for name, reason in left.items() if reason is why]:
            kinds = list(dict.fromkeys(map(any_number, names) if len(names) > 1 else names))
            more = ", ..." if kinds[_NAMES_SHOWN:] else ""
            lines.append(f"{why.value} ({len(names)}): {', '.join(map(repr, kinds[:_NAMES_SHOWN]))}{more}")
    return lines


def describe_left(left: Mapping[str, Why]) -> list[str]:
    """As `describe`, for a warning. Everyone expects the output head to be left, so it is not mentioned."""
    return describe({name: why for name, why in left.items() if why is not Why.HEAD})


def _count_experts(tensors: Shapes) -> dict[str, int]:
    """Counts the experts in each module that has any.

    The keys are the modules' names, each with a last dot.
    """
    members, stacks = defaultdict(set), {}
    for name, shape in tensors.items():
        if found := _EXPERT.match(name):
            if len(shape) == 3:
                stacks[found[1]] = shape[0]
            elif not found[2].startswith("shared"):
                members[found[1]].add(found[3])
    return {parent: len(names) for parent, names in members.items()} | stacks
