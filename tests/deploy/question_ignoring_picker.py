"""A simulated regression: the example network with its question embeddings set to zero."""

from examples.sentence_picker import SentencePicker


class QuestionIgnoringPicker(SentencePicker):
    def forward(self, embeddings, mask, encoded):
        return super().forward(0 * embeddings, mask, encoded)
