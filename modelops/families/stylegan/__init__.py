"""StyleGAN2, StyleGAN3 and EG3D: NVIDIA's TensorFlow and PyTorch pickles, and the plain file that they become."""

from modelops.families.stylegan.export.nvidia import ADA_PYTORCH, EG3D, STYLEGAN3
from modelops.families.stylegan.export.rosinality import ROSINALITY
from modelops.families.stylegan.layouts import PICKLE, PYTORCH, TF
from modelops.families.stylegan.reader import STYLEGAN_PICKLE
from modelops.families.stylegan.steps import force_fp16, pickle_to_pytorch, tf_to_pytorch

__all__ = [  # noqa: RUF022 (layouts go oldest first)
    "TF",
    "PICKLE",
    "PYTORCH",
    "STYLEGAN_PICKLE",
    "ADA_PYTORCH",
    "STYLEGAN3",
    "EG3D",
    "ROSINALITY",
    "tf_to_pytorch",
    "pickle_to_pytorch",
    "force_fp16",
]
