"""MLflow adapter: tracking, the model registry and the pyfunc model."""
