"""How a trainer with model code of its own holds the weights of a family's table."""

from collections.abc import Mapping
from typing import NamedTuple


class Arrangement(NamedTuple):
    """`modules` gives, by a table's name for a module, the trainer's tensors that hold its rows.

    `a + b` is the rows of both, and `a | b` is whichever is there. `{}` stands for weight or bias.
    The names of a layer's modules follow `prefix`. An entry with `{expert}` for a weight that
    stacks the experts gives one of them. A module that is not listed has the table's name.
    """

    modules: Mapping[str, str]
    prefix: str


# Weights whose parts take turns, and the setting that says how often. Others have them end to end.
TURNS = {
    "self_attn.q_proj": "num_attention_heads",  # each head's queries, then its output gates
    "self_attn.kv_b_proj": "num_attention_heads",
    "linear_attn.in_proj_qkvz": "linear_num_key_heads",
    "linear_attn.in_proj_ba": "linear_num_key_heads",
}
# The model types whose norms store their gain less one, but for that of a gated delta net.
ZERO_CENTRED = ("gemma2", "gemma3_text", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
GATED_NORM = "linear_attn.norm"
