"""From a checkpoint to grades: of frames, of procedures, and as an ONNX model."""
