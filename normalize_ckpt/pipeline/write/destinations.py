"""From what was typed as the destination to a folder, a prefix or a repository."""

from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.converters.hub.ids import SCHEME, HubId, parse_id
from normalize_ckpt.converters.locate import refuse_url
from normalize_ckpt.errors import UsageError
from normalize_ckpt.options import Options
from normalize_ckpt.paths import expanded
from normalize_ckpt.pipeline.plan import Plan
from normalize_ckpt.pipeline.write.publish import Destination


def repository_in(text: str, options: Options) -> HubId | None:
    """Refuses a destination that no plan could be written to."""
    if not text.startswith(SCHEME):
        refuse_url(text)
        return None
    if not (hub_id := parse_id(text)) or hub_id.path or "/" not in hub_id.repo:
        fix = f"give {SCHEME}org/name, or {SCHEME}org/name@branch"
        raise UsageError(f"{text} is not a repository on the Hub", fix)
    if options.ray or options.criteria:
        message = "the Hub gets one part at a time from this machine, so without --ray or --eval"
        raise UsageError(message, "convert into a folder or a bucket, and from there to the Hub")
    return hub_id


def destination_for(text: str, plan: Plan) -> Destination:
    if hub_id := repository_in(text, plan.options):
        from normalize_ckpt.pipeline.write.hub import CARD, HubDestination

        return HubDestination(hub_id, plan.files.get(CARD))
    if isinstance(path := expanded(text), BucketPath):
        from normalize_ckpt.pipeline.write.bucket import BucketDestination

        return BucketDestination(path)
    return Destination(path)
