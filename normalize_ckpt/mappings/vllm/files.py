"""The files of vLLM's sharded_state format."""

import re

from normalize_ckpt.parallel import Parallel

RANK_FORMAT = "rank files"
RANK_RECORD = "rank-layout.json"  # ours: it says where each weight went
RANK_FILE = re.compile(
    r"model-(rank|pp-(?P<stage>0|[1-9]\d{0,3})-tp)-(?P<rank>0|[1-9]\d{0,3})-part-\d+\.safetensors"
)


def rank_file(parallel: Parallel, gpu: int, part: int | str) -> str:
    stage, rank = divmod(gpu, parallel.tp)
    place = f"pp-{stage}-tp-{rank}" if parallel.pp > 1 else f"rank-{rank}"
    return f"model-{place}-part-{part}.safetensors"
