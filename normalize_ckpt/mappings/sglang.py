"""What SGLang makes of each architecture. Every entry is held against its loaders.

It reads vLLM's sharded_state format, but post-processes the model before it loads the files. So a
class gets rank files only if that step leaves it as it was.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from normalize_ckpt.mappings.vllm.schemes import Scheme
from normalize_ckpt.parallel import Parallel

RELEASE = (1, 0, 1)
TRAITS = frozenset({"transformers 5", "reads chat_template.jinja"})


class Class(NamedTuple):
    """`needs` are config keys that it reads and transformers does not write, with their meaning.

    `scheme.ties` may also be "unstaged": it ties the head only without pipeline stages. `unproved`
    says why it gets no rank files, and `flags` are those that its rank files depend on.
    """

    scheme: Scheme
    staged: bool = True
    needs: Mapping[str, Any] = {}
    unproved: str = ""
    flags: Mapping[str, str] = {}


MLP_BIAS = r".*\.mlp\..*\.bias"
DENSE_LAYER = r".*\.mlp\.(gate|up|down)_proj\."  # it gives every layer experts
PLAIN = Scheme(scales="", absent=MLP_BIAS)
LLAMA = Class(PLAIN._replace(everywhere="lm_head", ties="unstaged"))
MIXTURE = Class(
    PLAIN._replace(everywhere="lm_head", ties="cannot", absent=DENSE_LAYER),
    flags={"moe-runner-backend": "triton"},  # other kernels shuffle the experts
)
EVEN_HEADS = MIXTURE._replace(scheme=MIXTURE.scheme._replace(reads_head_size=False))
DEEPSEEK = Class(
    Scheme(ties="unstaged"),
    needs={"moe_layer_freq": 1, "scoring_func": "softmax"},
    unproved="whether it stacks the shared experts with the others depends on the GPU",
)

CLASSES = {
    "LlamaForCausalLM": LLAMA,
    "MistralForCausalLM": LLAMA,
    "Phi3ForCausalLM": LLAMA,
    "GraniteForCausalLM": Class(PLAIN._replace(absent=r".*\.bias"), staged=False),
    "Qwen2ForCausalLM": Class(PLAIN),
    "Qwen3ForCausalLM": Class(PLAIN),
    "Glm4ForCausalLM": Class(PLAIN._replace(ties="unstaged")),
    "Gemma2ForCausalLM": Class(
        Scheme(ties="must"),
        staged=False,
        needs={"hidden_act": "gelu_pytorch_tanh"},
        unproved="its norms keep a second copy of their weights, which rank files do not fill",
    ),
    "Gemma3ForCausalLM": Class(PLAIN._replace(unsplit="embed_tokens", ties="must"), staged=False),
    "GPT2LMHeadModel": Class(Scheme((), "", ties="must"), staged=False),
    "MixtralForCausalLM": EVEN_HEADS,
    "Qwen2MoeForCausalLM": EVEN_HEADS,
    "Qwen3MoeForCausalLM": MIXTURE,
    "DeepseekV2ForCausalLM": DEEPSEEK,
    "DeepseekV3ForCausalLM": DEEPSEEK,
    "GptOssForCausalLM": Class(
        Scheme(ties="cannot"), unproved="the type of its attention sinks depends on the GPU"
    ),
}


def stage_layers(layers: int, pp: int) -> list[range]:
    """Layers that are left over go to the last stages."""
    each, more = divmod(layers, pp)
    sizes = (each + (stage >= pp - more) for stage in range(pp))
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def rank_file(parallel: Parallel, gpu: int, part: int | str) -> str:
    """The stages' ranks are numbered through."""
    return f"model-rank-{gpu}-part-{part}.safetensors"
