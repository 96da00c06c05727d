"""Metrics, traces and the log of requests. None of them holds a prompt, a reply or a key."""
