"""The complete network: the layout policy, the image encoder and the module executor."""

import torch
from torch import Tensor, nn

from askwhy_server.reference_models.dmn.config import ModelConfig
from askwhy_server.reference_models.dmn.executor import Executor, ExecutorOutput
from askwhy_server.reference_models.dmn.image_encoder import ImageEncoder, ImageEncoding
from askwhy_server.reference_models.dmn.layouts import decode_layout
from askwhy_server.reference_models.dmn.policy import Decoder, DecoderOutput, Encoder, EncoderOutput
from askwhy_server.reference_models.vision.backbone import Backbone

_PRIOR_HIDDEN_SIZE = 500


class ModularNetwork(nn.Module):
    def __init__(self, config: ModelConfig, backbone: Backbone | None = None) -> None:
        """If `backbone` is None, `config.backbone` is built uninitialized, to load weights into."""
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.prior = None
        if config.style == "vqa" or config.question_only:
            self.prior = nn.Sequential(
                nn.Dropout(config.dropout),
                nn.Linear(config.lstm_width, _PRIOR_HIDDEN_SIZE),
                nn.SiLU(),
                nn.Dropout(config.dropout),
                nn.Linear(_PRIOR_HIDDEN_SIZE, len(config.answers)),
            )
        self.backbone = backbone or (
            Backbone.from_architecture(config.backbone) if config.backbone else None
        )
        if not config.question_only:
            # `sight` is a released weight key.
            self.sight = ImageEncoder(config, self.backbone.channels if self.backbone else None)
            self.decoder, self.executor = Decoder(config), Executor(config)

    def execute_layouts(
        self, question: EncoderOutput, layouts: Tensor, images: ImageEncoding, image_indices: Tensor
    ) -> tuple[DecoderOutput, ExecutorOutput]:
        """Execute the module ids in `layouts` [row, step] on `images` at `image_indices` [row].

        The executor's logits include the question-only prior.
        """
        decoded = self.decoder(question, layouts)
        names = [decode_layout(module_ids) for module_ids in layouts.tolist()]
        # Sums of many small masses need float32, and lower precision does not speed up the modules.
        with torch.autocast(layouts.device.type, enabled=False):
            output = self.executor(names, decoded.texts.float(), images, image_indices)
        return decoded, output._replace(logits=output.logits + self.compute_prior_logits(question))

    def compute_prior_logits(self, question: EncoderOutput) -> Tensor:
        """Return question-only logits [row, answer], or a scalar 0 if there is no prior."""
        if self.prior is None:
            return question.final_state.new_zeros((), dtype=torch.float32)
        logits: Tensor = self.prior(question.final_state).float()
        return logits
