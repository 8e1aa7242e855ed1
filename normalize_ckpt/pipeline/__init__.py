"""From a source and options to a plan, and from the plan to files."""
