"""The typed result, its folder and its delivery."""
