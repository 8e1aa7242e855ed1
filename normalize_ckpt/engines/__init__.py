"""What each inference engine loads, and how it is started. An engine is a module and a row here."""

from normalize_ckpt.engines.base import Engine
from normalize_ckpt.engines.hf import Transformers
from normalize_ckpt.engines.sglang import Sglang
from normalize_ckpt.engines.vllm.engine import Vllm
from normalize_ckpt.options import Options

ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (Vllm, Sglang, Transformers)}


def engine_for(options: Options) -> Engine:
    return ENGINES[options.target].chosen_by(options)
