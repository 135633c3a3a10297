from driver.fixtures import bundle, cards, rehearse  # noqa: F401
