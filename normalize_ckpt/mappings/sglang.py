"""What SGLang makes of each architecture. Every entry is held against its loaders.

It reads vLLM's sharded_state format, but post-processes the model before it loads the files. So a
class gets rank files only if that step leaves it as it was.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.vllm.model_class import NO_BIAS, ModelClass

NAME, RELEASE = "sglang", (1, 0, 1)


class SglangClass(NamedTuple):
    """`needs` are config keys that it reads and transformers does not write, with their values.

    It may be `staged` in a pipeline, and tie its head `across` the stages. `unproved` says why it
    gets no rank files, and `flags` are those that its rank files depend on.
    """

    model_class: ModelClass
    staged: bool = True
    across: bool = False
    only_experts: bool = False
    needs: Mapping[str, Any] = {}
    unproved: str = ""
    flags: Mapping[str, str] = {}

    def misfit(self, architecture: Architecture, tied: bool) -> str | None:
        """Why it would build another model than the checkpoint's, whatever the layout."""
        if self.only_experts and "ffn" in architecture.axes:
            return "builds every layer as MoE, so it cannot load this model's dense MLP layers"
        return self.model_class.misfit(architecture, tied)


NO_MLP_BIAS = (("mlp_bias", False),)
PLAIN = ModelClass(scales="")
LLAMA = PLAIN._replace(everywhere="lm_head", assumes=NO_MLP_BIAS)
MOE = PLAIN._replace(everywhere="lm_head", ties="cannot")
TRITON = {"moe-runner-backend": "triton"}  # other kernels shuffle the experts
EVEN_HEADS = SglangClass(MOE._replace(reads_head_size=False), only_experts=True, flags=TRITON)
DEEPSEEK = SglangClass(
    ModelClass(assumes=NO_BIAS),
    needs={"moe_layer_freq": 1, "scoring_func": "softmax"},
    unproved="sizes and server flags decide whether the shared expert joins the fused experts",
)

CLASSES = {
    "LlamaForCausalLM": SglangClass(LLAMA),
    "MistralForCausalLM": SglangClass(LLAMA),
    "Phi3ForCausalLM": SglangClass(LLAMA._replace(assumes=NO_BIAS)),
    "GraniteForCausalLM": SglangClass(PLAIN._replace(assumes=NO_BIAS + NO_MLP_BIAS), staged=False),
    "Qwen2ForCausalLM": SglangClass(PLAIN, across=True),
    "Qwen3ForCausalLM": SglangClass(PLAIN, across=True),
    "Glm4ForCausalLM": SglangClass(PLAIN),
    "Gemma2ForCausalLM": SglangClass(
        ModelClass(ties="must"),
        staged=False,
        needs={"hidden_act": "gelu_pytorch_tanh"},
        unproved="the norms keep a second copy of their weights, which rank files do not fill",
    ),
    "Gemma3ForCausalLM": SglangClass(
        PLAIN._replace(unsplit="embed_tokens", ties="must"), staged=False
    ),
    "GPT2LMHeadModel": SglangClass(PLAIN._replace(renames=(), ties="must"), staged=False),
    "MixtralForCausalLM": EVEN_HEADS,
    "Qwen2MoeForCausalLM": EVEN_HEADS,
    "Qwen3MoeForCausalLM": SglangClass(MOE, only_experts=True, flags=TRITON),
    "DeepseekV2ForCausalLM": DEEPSEEK,
    "DeepseekV3ForCausalLM": DEEPSEEK,
    "GptOssForCausalLM": SglangClass(
        ModelClass(ties="cannot"), unproved="the attention sinks' dtype depends on the GPU"
    ),
}
FREE_HEADS = frozenset(
    f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Granite", "Qwen2", "Qwen3", "Qwen3Moe")
)


def stage_layers(layers: int, pp: int) -> list[range]:
    """Layers that are left over go to the last stages."""
    each, more = divmod(layers, pp)
    sizes = (each + (stage >= pp - more) for stage in range(pp))
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
