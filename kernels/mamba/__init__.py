"""Mamba's scans, and its step for decoding."""
