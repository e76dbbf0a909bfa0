"""ONNX Runtime's sessions and its ways of calling them. Nothing here needs the onnx package."""
