"""Image corruptions at five severities: ImageNet-C's 19 and DivAlign's three Fourier ones.

ImageNet-C's parameter values are those of `imagecorruptions` (Michaelis et al. 2019).
"""

from divalign_cli.corruptions.registry import CORRUPTION_GROUPS as CORRUPTION_GROUPS
from divalign_cli.corruptions.registry import CORRUPTION_NAMES as CORRUPTION_NAMES
from divalign_cli.corruptions.registry import IMAGENET_C_15 as IMAGENET_C_15
from divalign_cli.corruptions.registry import SEVERITIES as SEVERITIES
from divalign_cli.corruptions.registry import TRAINING_CORRUPTIONS as TRAINING_CORRUPTIONS
from divalign_cli.corruptions.registry import (
    check_corruption_available as check_corruption_available,
)
from divalign_cli.corruptions.registry import corrupt as corrupt
from divalign_cli.corruptions.registry import is_corruption_available as is_corruption_available
from divalign_cli.corruptions.registry import resolve_names as resolve_names
