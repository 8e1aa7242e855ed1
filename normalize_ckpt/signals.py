"""Whether the process is on its way out."""

import threading

# The command sets this at a signal. It then unwinds and exits, with no shutdown of libraries.
exiting = threading.Event()
