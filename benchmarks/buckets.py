"""A 1.1B model from a bucket to a bucket, through SeaweedFS. `make bench-buckets` runs this."""

import argparse
import os
from statistics import median

from benchmarks.harness import WORK, Result, make_inputs, once, ours, scratch, script, table
from tests.support import s3
from tests.support.proxy import Proxy, forwarding_to

IN, OUT = "s3://models", "s3://outputs/out"
# No file may grow beyond 1 MB, so a job that kept weights on disk would fail.
NO_DISK = ["sh", "-c", 'ulimit -f 2048; exec "$@"', "-"]
JOBS = {
    "floor": script("bucket_floor.py", f"{IN}/base/model.safetensors", OUT),
    **{f"TP {tp}": ours(f"{IN}/base", OUT, "--tp", str(tp)) for tp in (1, 2, 8)},
    "TP 8, LoRA rank 16": ours(f"{IN}/base", OUT, "--tp", "8", "--lora", f"{IN}/lora16"),
}


def run(command, client):
    """Only deleting a bucket gives its disk space back at once."""
    client.create_bucket(Bucket="outputs")
    client.put_object(Bucket="outputs", Key="ready", Body=bytes(1 << 20))
    os.sync()
    before = sum(os.times()[2:4])
    result = *once([*NO_DISK, *command]), sum(os.times()[2:4]) - before
    for entry in client.list_objects_v2(Bucket="outputs")["Contents"]:
        client.delete_object(Bucket="outputs", Key=entry["Key"])
    client.delete_bucket(Bucket="outputs")
    return result


def measure(names, endpoint, rounds, proxy=None):
    os.environ.update(s3.settings(proxy.url if proxy else endpoint))
    client, runs, fetched = s3.client_of(endpoint), {name: [] for name in names}, {}
    for _ in range(rounds):
        for name in names:
            runs[name].append(run(JOBS[name], client))
            if proxy:
                fetched[name] = proxy.fetched(), len(proxy.log)
                proxy.log.clear()
    results, cpu = {}, {}
    for name, samples in runs.items():
        seconds, megabytes, cpu[name] = zip(*samples, strict=True)
        results[name] = Result(median(seconds), max(megabytes), max(seconds) / min(seconds))
    delay = f", {proxy.delay * 1000:.0f} ms added to each request" if proxy else ""
    table(f"1.1B parameters, bucket to bucket{delay}", results)
    print("CPU seconds:", "; ".join(f"{name} {median(own):.1f}" for name, own in cpu.items()))
    for name, (nbytes, requests) in fetched.items():
        print(f"{name}: {nbytes / fetched['floor'][0]:.3f} times the bytes, {requests} requests")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delays", type=int, nargs="+", default=[0, 30], help="in ms")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS][1:])
    options = parser.parse_args()
    with s3.isolate(), scratch(WORK) as folder, s3.seaweedfs(folder) as endpoint:
        make_inputs(inputs := folder / "inputs", "1.1B", "base", "lora16")
        for file in inputs.glob("*/*"):
            with file.open("rb") as body:
                key = str(file.relative_to(inputs))
                s3.client_of(endpoint).put_object(Bucket="models", Key=key, Body=body)
            file.unlink()
        for delay in options.delays:
            with Proxy(forwarding_to(endpoint), delay / 1000) as proxy:
                measure(["floor", *options.jobs], endpoint, options.rounds, delay and proxy)
