"""What a code means, from the table that the manual's page is written from."""

from dataclasses import dataclass

from normalize_ckpt.codes import codes
from normalize_ckpt.errors import UsageError, did_you_mean
from normalize_ckpt.report import Result


@dataclass(frozen=True)
class Explanation(Result):
    code: str
    kinds: tuple[str, ...]
    cause: str
    engine: str
    remedy: str


def explain(code: str) -> Explanation:
    if not (row := codes().get(code := code.strip("[]").lower())):
        fix = did_you_mean(code, codes()) + "give a code from a message, such as tp-indivisible"
        raise UsageError(f"there is no code {code}", fix)
    return Explanation(code, row.kinds, row.cause, row.engine, row.remedy)
