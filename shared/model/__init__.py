"""Reading a model's folder: its config, by the rules of its family, its files and quantization."""
