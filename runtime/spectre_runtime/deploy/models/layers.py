"""The state of recurrent layers, which they keep in place of KV."""

from dataclasses import dataclass

GATED_DELTA, MAMBA2, KDA = "gated-delta", "Mamba-2", "Kimi Delta Attention"


@dataclass(frozen=True)
class RecurrentState:
    """One request's state, whose size does not depend on its length."""

    kind: str
    layers: int
    heads: int
    groups: int  # of heads that share their keys
    head_size: int
    conv_channels: int  # of one layer's convolution
    conv_values: int  # numbers in the convolutions' windows, over all layers
    matrix_values: int
    dtype: str | None  # of the matrices, if the config names one

    def splits_across(self, tp: int) -> bool:
        copies_keys = self.kind == MAMBA2 and self.groups == 1
        return self.heads % tp == 0 and (copies_keys or self.groups % tp == 0)
