"""The speech stage: Piper voices on ONNX Runtime."""
