"""A plain hashed copy from a bucket to a bucket, with enough streams to hide the latency.

Usage: python bucket_floor.py s3://BUCKET/KEY s3://BUCKET/PREFIX
"""

import hashlib
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from obstore.store import from_url

STREAMS, CHUNK = 8, 8 << 20
folder, _, name = sys.argv[1].rpartition("/")
source, out = (from_url(u, client_options={"allow_http": True}) for u in (folder, sys.argv[2]))
size = source.head(name)["size"]


def chunks(part):
    digest, stop = hashlib.sha256(), size * (part + 1) // STREAMS
    starts, coming = range(size * part // STREAMS, stop, CHUNK), deque()
    for start in [*starts, None]:  # each is asked for while the one before it is hashed
        if start is not None:
            end = min(stop, start + CHUNK)
            coming.append(fetching.submit(source.get_range, name, start=start, end=end))
        if start != starts[0]:
            digest.update(chunk := coming.popleft().result())
            yield chunk


def work(part):
    out.put(str(part), chunks(part), chunk_size=CHUNK, max_concurrency=4)


with ThreadPoolExecutor(2 * STREAMS) as fetching, ThreadPoolExecutor(STREAMS) as pool:
    list(pool.map(work, range(STREAMS)))
