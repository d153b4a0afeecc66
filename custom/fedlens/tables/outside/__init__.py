"""Models that were trained elsewhere: XGBoost's and LightGBM's trees, and ONNX graphs."""
