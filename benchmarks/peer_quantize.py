"""llm-compressor's way to quantize without data. Usage: python peer_quantize.py IN OUT PRESET"""

import os
import sys

from llmcompressor import model_free_ptq

source, out, preset = sys.argv[1:]
ignore, cores = ["lm_head", "model.embed_tokens"], len(os.sched_getaffinity(0))
model_free_ptq(source, out, preset, ignore=ignore, device="cpu", max_workers=cores)
