"""The command line, and the checker, benchmark and tuner behind it. `card_kit` is for a checkout, and in no wheel."""
