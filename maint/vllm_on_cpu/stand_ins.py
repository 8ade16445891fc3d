"""Lets vLLM's CUDA wheel run on a CPU. Importing this gives plain PyTorch for the compiled ops that it lacks.

They do only what greedy decoding of a decoder needs. None of them is in the path of a quantized layer.
"""

from itertools import pairwise

import torch
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

# On x86 vLLM asks for a Triton of its own, and otherwise takes a runner that needs none.
CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False


def stands_in(namespace):
    def register(function):
        setattr(getattr(torch.ops, namespace), function.__name__, function)

    return register


def requests(slots, starts):
    """Each request's place in the batch, its slot in the runner's tables, and the span of its tokens."""
    spans = pairwise(starts.tolist())
    return [(row, slot, *next(spans)) for row, slot in enumerate(slots.tolist())]


@stands_in("_C")
def init_cpu_memory_env(*_):
    pass


@stands_in("_C")
def gather_block_table_cpu(table, output, slots, counts, _):
    for row, slot in enumerate(slots.tolist()):
        output[row, : counts[slot]] = table[slot, : counts[slot]]


@stands_in("_C")
def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, block_size, is_enabled, padding):
    mapping.fill_(padding)
    for _, slot, start, end in requests(slots, starts) if is_enabled else ():
        own = positions[start:end]
        mapping[start:end] = table[slot, own // block_size] * block_size + own % block_size


@stands_in("_C")
def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, all_tokens, prompt_lengths, computed):
    for _, slot, start, end in requests(slots, starts):
        if (done := int(computed[slot])) < prompt_lengths[slot]:
            input_ids[start:end] = all_tokens[slot, done : done + end - start]
            if done + end - start < prompt_lengths[slot]:
                next_tokens[..., slot] = all_tokens[slot, done + end - start]


@stands_in("_C")
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, slot, start, end in requests(slots, starts):
        positions[start:end] = computed[slot] + torch.arange(end - start)
        lengths[row] = computed[slot] + end - start


@stands_in("_C")
def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_tokens, starts, lengths, prompt_lengths, *_):
    for row, slot, _, end in requests(slots, starts):
        if lengths[row] > prompt_lengths[slot]:
            input_ids[end - 1] = last_tokens[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


@stands_in("_C")
def post_update_cpu(slots, computed, last_tokens, _, sampled, counts, rejected, starts, all_tokens, totals):
    for row, slot, start, end in requests(slots, starts):
        if counts[row]:
            last_tokens[slot] = all_tokens[slot, totals[slot]] = sampled[row, 0]
            totals[slot] += 1
        computed[slot] += end - start - rejected[row]


@stands_in("_C")
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@stands_in("_C")
def get_scheduler_metadata(*_):
    return torch.empty(0)


@stands_in("_C")
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, mapping, *_):
    """A cache is [blocks, heads, block size, head size]."""
    (tokens,), size = (mapping >= 0).nonzero(as_tuple=True), key_cache.shape[2]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[mapping[tokens] // size, :, mapping[tokens] % size] = new[tokens]


@stands_in("_C")
def cpu_attention_with_kv_cache(queries, key_cache, value_cache, output, starts, lengths, scale, *others):
    is_causal, slopes, window, table, softcap, _, sinks, *_ = others
    assert is_causal
    assert (slopes, sinks, softcap) == (None, None, 0)
    for row, _, start, end in requests(torch.arange(len(lengths)), starts):
        length = int(lengths[row])
        blocks = table[row, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            each[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for each in (key_cache, value_cache)
        )
        back = torch.arange(length - end + start, length)[:, None] - torch.arange(length)
        is_seen = (back >= 0) & (back < (window if window > 0 else length))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            queries[start:end].transpose(0, 1), keys, values, is_seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)


@stands_in("_moe_C")
def topk_softmax(weights, ids, _, logits, renormalizes, bias, is_padding):
    assert bias is None
    best, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalizes else best)
    ids.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[:, None], -1))
