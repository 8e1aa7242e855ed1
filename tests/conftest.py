import os

# Triton reads this when it is imported. `make test-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")
