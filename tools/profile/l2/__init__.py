"""What reaches DRAM. Tensors are cut into cells at the edges of their boxes, and the cells go through a model of L2."""
