"""Plan a job from headers, run it in bands, and publish the result."""
