"""The MLflow pyfunc model: audio bytes in, text out. Each version stores a copy of this file."""

import mlflow
import pandas as pd

# Only the public name, which also resolves in a process that has already imported a later release.
from sonant import Recognizer


class Transcriber(mlflow.pyfunc.PythonModel):
    def load_context(self, context: mlflow.pyfunc.PythonModelContext) -> None:
        self.recognizer = Recognizer.load(context.artifacts["model"])

    def predict(self, context: object, model_input: pd.DataFrame, params: object = None) -> list[str]:
        texts: list[str] = []
        for _, result in self.recognizer.transcribe_each(map(bytes, model_input["audio"])):
            if isinstance(result, Exception):  # the server returns only MlflowException messages
                raise mlflow.MlflowException.invalid_parameter_value(f"row {len(texts)}: {result}")
            texts.append(result.text)
        return texts


mlflow.models.set_model(Transcriber())
