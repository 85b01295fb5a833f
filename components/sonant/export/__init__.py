"""Export to standalone float32 and int8 ONNX graphs."""
