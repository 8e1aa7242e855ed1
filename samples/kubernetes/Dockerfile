# From the root of the repository:
#   docker build --file samples/kubernetes/Dockerfile --tag normalize-ckpt .
FROM python:3.11-slim
COPY pyproject.toml setup.cfg README.md /src/
COPY normalize_ckpt /src/normalize_ckpt
RUN pip install --no-cache-dir /src && rm -r /src
USER 65534
ENTRYPOINT ["normalize-ckpt"]
