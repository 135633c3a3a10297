"""What the hardware offers, as rows of tables: architectures, MMA atoms and copy atoms."""
