"""What leaves the process: files, pickles and ONNX graphs."""
