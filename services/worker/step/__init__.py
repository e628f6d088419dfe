"""Running one planned step: the model runner, CUDA graphs, grammar masks and scoring."""
