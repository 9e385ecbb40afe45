"""The [net] section: the input's size and the training schedule, with C's defaults."""

from dataclasses import dataclass, replace

from darknet_py.utils import limits

from .dialect import Dialect
from .sections import Section, declare_option

POLICIES = ("constant", "steps", "step", "exp", "poly", "sigmoid", "random", "sgdr")


@dataclass(frozen=True)
class NetOptions:
    """The keys of the [net] section."""

    width: int = declare_option(0, 0, limits.MAX_INPUT_SIZE)
    height: int = declare_option(0, 0, limits.MAX_INPUT_SIZE)
    channels: int = declare_option(0, 0, limits.MAX_INPUT_SIZE)
    letter_box: bool = False
    # One update covers `batch` images, in `subdivisions` forward passes.
    batch: int = declare_option(1, 1, 1 << 16)
    subdivisions: int = declare_option(1, 1, 1 << 16)
    max_batches: int = declare_option(0, 0)
    learning_rate: float = declare_option(0.001, 0)
    momentum: float = declare_option(0.9, 0, 1)
    decay: float = declare_option(0.0001, 0)
    adam: bool = False
    B1: float = declare_option(0.9, 0, 1)
    B2: float = declare_option(0.999, 0, 1)
    eps: float = declare_option(1e-7, 0)
    clip: float = declare_option(0.0, 0)
    ema_alpha: float = declare_option(0.0, 0, 1)
    # Learning rate schedule.
    policy: str = declare_option("constant", choices=POLICIES)
    burn_in: int = declare_option(0, 0)
    power: float = declare_option(4.0, 0, 100)
    step: int = declare_option(1, 1)
    scale: float = declare_option(1.0, 0)
    steps: tuple[float, ...] = ()
    scales: tuple[float, ...] = declare_option((), 0)
    gamma: float = 1.0
    learning_rate_min: float = declare_option(1e-5, 0)
    sgdr_cycle: int = declare_option(0, 0)
    sgdr_mult: int = declare_option(2, 1)
    # Augmentation.
    angle: float = 0.0
    aspect: float = declare_option(1.0, 0)
    saturation: float = declare_option(1.0, 0)
    exposure: float = declare_option(1.0, 0)
    hue: float = 0.0
    flip: bool = True
    min_crop: int = declare_option(0, 0, 2 * limits.MAX_INPUT_SIZE)
    max_crop: int = declare_option(0, 0, 2 * limits.MAX_INPUT_SIZE)
    center: bool = False
    random: bool = False
    resize_step: int = declare_option(32, 1, limits.MAX_INPUT_SIZE)
    mosaic: bool = False
    mosaic_bound: bool = False
    mixup: bool = False
    cutmix: bool = False
    blur: int = declare_option(0, 0, 1000)
    gaussian_noise: int = declare_option(0, 0)
    label_smooth_eps: float = declare_option(0.0, 0, 1)

    @property
    def minibatch(self) -> int:
        """Images in one forward pass of training."""
        return max(1, self.batch // self.subdivisions)


def parse_net_options(section: Section, dialect: Dialect) -> NetOptions:
    """Parse and validate the [net] section."""
    width = section.get_int("width", 0, 0, limits.MAX_INPUT_SIZE)
    cycle = section.get_int("max_batches", 0, 0)
    net = section.read_options(NetOptions, min_crop=width, max_crop=2 * width, sgdr_cycle=cycle, eps=dialect.adam_eps)
    if not net.width and section.get_int("inputs", 0, 0):  # a network for vectors
        net = replace(net, width=1, height=1, channels=section.get_int("inputs", 0))
    for key in ("width", "height", "channels"):
        if not getattr(net, key):
            raise section.make_error(f"needs {key}", key, "give the input's width, height and channels")
    if net.policy == "steps" and not 0 < len(net.steps) <= len(net.scales):
        message = f"policy=steps has {len(net.steps)} steps and {len(net.scales)} scales"
        section.training_errors.append(section.make_error(message, "steps", "give one scale for each step"))
    if net.batch < net.subdivisions:
        message = f"batch={net.batch} cannot be cut into subdivisions={net.subdivisions}"
        section.training_errors.append(section.make_error(message, "batch", "make batch a multiple of subdivisions"))
    section.reject_keys("time_steps", neutral=1)
    section.reject_keys(*_KEYS_UNSUPPORTED_IN_TRAINING.split(), training=True)
    section.ignore_keys(*_IGNORED_KEYS.split())
    return net


_KEYS_UNSUPPORTED_IN_TRAINING = (
    "adversarial_lr attention contrastive unsupervised dynamic_minibatch weights_reject_freq min_ratio "
    "max_ratio equidistant_point badlabels_rejection_percentage num_sigmas_reject_badlabels seq_scales "
    "notruth track"
)
# Settings of C's display, memory and half precision, and unused keys of stock cfgs.
_IGNORED_KEYS = (
    "inputs max_epochs seen max_chart_loss workspace_size_limit_MB optimized_memory use_cuda_graph "
    "show_receptive_field try_fix_nan augment_speed sequential_subdivisions contrastive_jit_flip "
    "contrastive_color loss_scale"
)
