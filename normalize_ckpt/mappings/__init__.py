"""Architectures, engines and name rules: tables and arithmetic, with no I/O."""
