"""What lowering adds to the traced IR: tiles with a place, pipelines, and the statements that move and order them."""
