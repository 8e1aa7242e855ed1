"""What llama.cpp calls things, and what its converter does to them."""
