"""A PTX simulator: a second device behind the launcher."""
