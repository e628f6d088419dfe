"""What a model's folder says: its config, its files and its quantization."""
