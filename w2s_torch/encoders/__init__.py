"""Frozen encoders that map images and texts to features."""

lazy from w2s_torch.data.inputs import Images, Texts
lazy from w2s_torch.encoders.backbone import TrainableBlocks
lazy from w2s_torch.encoders.build import build_trainable_blocks, encode, make_encoder
lazy from w2s_torch.encoders.config import EncoderConfig
lazy from w2s_torch.encoders.encoder import Encoder
lazy from w2s_torch.utils.files import get_cache_directory

__all__ = [
    "Encoder",
    "EncoderConfig",
    "Images",
    "Texts",
    "TrainableBlocks",
    "build_trainable_blocks",
    "encode",
    "get_cache_directory",
    "make_encoder",
]
