"""What every service agrees on: settings, the model config, messages and Redis keys."""
