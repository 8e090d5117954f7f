"""Computes the outputs of an exported file as `predict` does."""

from torch import Tensor, nn

from domainbed_ext.inference.model import TrainedModel, predict_from_scores, scores_and_features

# The last output serves only to check the file, since the flag alone may agree by chance. It is then removed.
FEATURES = "features"


class WithAllOutputs(nn.Module):
    """A model that returns its scores and all of its answers, by their names."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.model, self.input_shape = model, model.input_shape
        self.eval()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        scores, features = scores_and_features(self.model, images, self.model.flags_unfamiliar)
        prediction = predict_from_scores([self.model], [scores], features=features)
        outputs = {
            "scores": scores,
            "probabilities": prediction.probabilities,
            "uncertainty": prediction.uncertainty.to(scores.dtype),
            "unfamiliar": prediction.unfamiliar,
            "prediction_set": prediction.prediction_set,
            FEATURES: features if self.model.flags_unfamiliar else None,
        }
        return {name: values for name, values in outputs.items() if values is not None}


# What a file is made from. A `TrainedModel` returns its scores alone.
Exported = WithAllOutputs | TrainedModel
