"""The language: plain Python that records IR as it runs."""
