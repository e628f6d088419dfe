"""Reading a checkpoint into the model's parameters, and keeping copies for updates and sleep."""
