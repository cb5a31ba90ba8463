"""The configuration of a QANet. `name=` pins a field's spelling in `--set` and `network.json`."""

from typing import Annotated

from msgspec import Meta, Struct, field

from askwhy_server.reference_models.ranges import Fraction, LayerCount, LayerSize

_WordCount = Annotated[int, Meta(ge=0, le=1_000_000)]


class ModelConfig(Struct, frozen=True):
    """Layer sizes and options. The defaults are the published ones."""

    hidden_size: LayerSize = field(default=128, name="width")
    head_count: LayerCount = field(default=8, name="heads")
    character_size: LayerSize = field(default=200, name="character_width")
    character_filters: LayerSize = 200
    embedding_convolutions: LayerCount = 4
    embedding_kernel_size: LayerCount = field(default=7, name="embedding_kernel")
    block_count: LayerCount = field(default=7, name="blocks")
    convolutions: LayerCount = 2
    kernel_size: LayerCount = field(default=5, name="kernel")
    dropout: Fraction = 0.1
    embedding_dropout: Fraction = 0.1
    character_dropout: Fraction = 0.05
    layer_dropout: Fraction = 0.1
    position_scale: float = field(default=1.0, name="positions")
    """The amplitude of the sinusoidal position encoding that each block adds."""

    # The remaining options are not in the paper. They let a small network converge in minutes.
    use_match_features: bool = field(default=False, name="matching")
    """Add the trigram and word vector similarities between passage and question tokens."""
    attention_range: Annotated[float, Meta(ge=0)] = field(default=0.0, name="reach")
    """Head h subtracts distance / (attention_range * 4**h) from its scores. 0 disables the bias."""
    trainable_words: _WordCount = field(default=0, name="learned_words")
    """The number of most frequent words with a trainable embedding besides the frozen vector."""
    use_gelu: bool = field(default=False, name="smooth")
    """Use GELU instead of ReLU, whose gradient is discontinuous along the integration path."""

    def __post_init__(self) -> None:
        if self.hidden_size % 2 or self.hidden_size % self.head_count:
            raise ValueError("width must be even, and a multiple of heads")
        if not (self.kernel_size % 2 and self.embedding_kernel_size % 2):
            raise ValueError("kernel and embedding_kernel must be odd")


class CheckpointConfig(Struct, frozen=True):
    """The `config` of `network.json`."""

    model: ModelConfig = field(name="shape")
    words: list[str]
    vector_size: int = field(name="vector_width")
    may_abstain: bool
    """Whether the training data had unanswerable questions."""
