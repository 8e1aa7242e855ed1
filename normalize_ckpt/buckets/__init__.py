"""Object storage: `s3://`, `gs://` and `az://`. obstore is imported at the first request."""
