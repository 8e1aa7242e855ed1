"""What each inference engine loads, and how it is started."""
