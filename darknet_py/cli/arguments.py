"""The base class of commands, their argument parser, and the arguments that several of them share."""

from __future__ import annotations

import argparse
import inspect
import json
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from darknet_py import zoo
from darknet_py.cfg.dialect import ALEXEYAB, DIALECTS
from darknet_py.cfg.resolve import FITTINGS
from darknet_py.errors import DarknetError
from darknet_py.layout import ProjectLayout
from darknet_py.pipeline.sources import MEDIA_SUFFIXES

from .flags import FLAGS, normalize_darknet_argv
from .values import parse_positive_int, parse_size

if TYPE_CHECKING:
    from darknet_py.model import Model

logger = logging.getLogger(__name__)
_DARKNET_COMMANDS = ("detect", "classify", "map", "detector", "classifier", "partial", "ops", "speed")


class Command(ABC):
    """Base class of commands. A subclass's docstring is its --help text."""

    ignored_flags: ClassVar[dict[str, str]] = {}  # Darknet flag -> this command's reason, for the warning
    refused_flags: ClassVar[dict[str, str]] = {}  # Darknet flag that would change C's result -> the error's hint

    def __init__(self, name: str, argv: Sequence[str] = ()) -> None:
        self.name = name
        self.argv = list(argv)  # without the command's name
        self.accepts_darknet_flags = name.split()[0] in _DARKNET_COMMANDS

    @abstractmethod
    def add_arguments(self, parser: CommandParser) -> None:
        """Declare the command's arguments."""

    @abstractmethod
    def run(self, args: argparse.Namespace) -> int | None:
        """Run the command and return its exit status, or None for 0."""

    def can_distribute(self, args: argparse.Namespace) -> bool:
        """Return whether `-gpus 0,1` runs this command in one process for each GPU, rather than on the first."""
        return False

    def build_parser(self) -> CommandParser:
        """Build the command's parser."""
        parser = CommandParser(self.name, self.__doc__ or "")
        self.add_arguments(parser)
        if self.accepts_darknet_flags:
            parser.add_darknet_flag("-log", help=argparse.SUPPRESS)
        return parser

    def parse_arguments(self) -> argparse.Namespace:
        """Parse `self.argv`. As in Darknet, flags are accepted at any position, and some select a dialect."""
        parser = self.build_parser()
        if not self.accepts_darknet_flags:
            return parser.parse_intermixed_args(self.argv)
        normalized = normalize_darknet_argv(self.argv, parser.option_strings)
        for flag in normalized.ignored_flags:
            spelling = normalized.flags[flag]
            if flag in self.refused_flags:
                raise DarknetError(f"{spelling} is not supported", hint=self.refused_flags[flag])
            if flag != "-dont_show":  # a command that lacks it opens no window anyway
                logger.warning(f"{spelling} is ignored: {self.ignored_flags.get(flag, FLAGS[flag].ignored_reason)}")
        args, extra_arguments = parser.parse_known_intermixed_args(normalized.argv)
        if unrecognized := [argument for argument in extra_arguments if argument not in normalized.switch_values]:
            parser.error(f"unrecognized arguments: {' '.join(unrecognized)}")
        _refuse_expanded_glob(normalized.argv)
        for value in extra_arguments:
            logger.warning(f"{value} is ignored, as in C: {normalized.switch_values[value]} takes no value")
        if "data" in args and "weights" in args:
            _assign_files_by_suffix(args)
        dialect_flags = [flag for flag in normalized.flags if FLAGS[flag].selects_fork]
        if "darknet_out" in args and (args.darknet_out or "").endswith(".json"):
            dialect_flags.append("-out with a .json file")
        if dialect_flags and args.dialect is None:
            args.dialect, args.dialect_flag = ALEXEYAB.name, dialect_flags[0]
        return args


class CommandParser(argparse.ArgumentParser):
    """An ArgumentParser that raises DarknetError, and declares the shared arguments."""

    def __init__(self, command_name: str, help_text: str) -> None:
        self.option_strings: set[str] = set()
        self._add_to_group = super().add_argument
        description, heading, examples = inspect.cleandoc(help_text).partition("Example")
        super().__init__(
            prog=f"darknet-py {command_name}",
            description=description,
            epilog=heading + examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        """Raise DarknetError instead of exiting."""
        raise DarknetError(message, hint=f"see {self.prog} --help")

    def begin_group(self, title: str) -> None:
        """List the arguments that are added from now on under `title` in --help."""
        self._add_to_group = self.add_argument_group(title).add_argument

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        """Add an argument to the current group, and record its option strings."""
        action = self._add_to_group(*names, **options)
        self.option_strings.update(action.option_strings)
        return action

    def add_flag(self, *names: str, help: str) -> None:
        """Add a boolean option."""
        self.add_argument(*names, action="store_true", help=help)

    def add_darknet_flag(self, name: str, *aliases: str, **options: Any) -> None:
        """Add the flag `name` with the type and metavar that FLAGS declares. `options` go to `add_argument`."""
        flag = FLAGS[name]
        if flag.parse_value:
            default_options: dict[str, Any] = {"type": flag.parse_value, "metavar": flag.metavar}
        else:
            default_options = {"action": "store_const" if "const" in options else "store_true"}
        self.add_argument(*aliases, name, **(default_options | options))

    def add_json_option(self) -> None:
        """Add --json."""
        self.add_flag("--json", help="print the result as JSON")

    def add_graph_options(self) -> None:
        """Add --dialect and --size. `args.dialect_flag` is the Darknet flag that selected the dialect, if any."""
        self.add_argument("--dialect", choices=DIALECTS, help="the fork to follow (default: inferred from the files)")
        self.add_argument("--size", type=parse_size, help="the input size, as 608 or 608x352 (default: the cfg's)")
        self.set_defaults(dialect_flag=None)

    def add_fitting_options(self) -> None:
        """Add --fitting and -letter_box."""
        help = "the resize mode; crop is for classifiers (default: the mode used in training)"
        self.add_argument("--fitting", "--fit", choices=FITTINGS, help=help)
        self.add_darknet_flag("-letter_box", dest="fitting", const="letterbox", help="--fitting letterbox")

    def add_device_options(self, multi_gpu: bool = False) -> None:
        """Add --device, -i, -gpus and -nogpu, which `resolve_device` combines, and --threads."""
        help = "auto (the default: a GPU if there is one), cpu, cuda or cuda:N"
        self.add_argument("--device", default="auto", help=help)
        self.add_darknet_flag("-i", dest="gpus", help="use GPU N if it exists; -1 is the CPU")
        self.add_darknet_flag("-gpus", help="run one process on each of these GPUs" if multi_gpu else argparse.SUPPRESS)
        self.add_darknet_flag("-nogpu", dest="device", const="cpu", help="use the CPU")
        help = "the network's CPU threads (default: OMP_NUM_THREADS, or one for each core)"
        self.add_argument("--threads", type=parse_positive_int, metavar="N", help=help)

    def add_model_options(self, multi_gpu: bool = False) -> None:
        """Add every option that `load_model` reads."""
        self.add_graph_options()
        self.add_fitting_options()
        self.add_device_options(multi_gpu)
        help = "fp32 is exact (the default); fp16 needs a GPU; fast is the fastest that the device supports"
        self.add_argument("--precision", choices=("fp32", "fp16", "fast"), default="fp32", help=help)


def _refuse_expanded_glob(argv: Sequence[str]) -> None:
    """Raise for `--out a.png b.png` if both exist in one directory, as after shell expansion of `--out *.png`."""
    for option, *paths in zip(argv, argv[1:], argv[2:]):
        if (
            option in ("--out", "-out", "-out_filename")
            and all(os.path.isfile(path) and path.lower().endswith(MEDIA_SUFFIXES) for path in paths)
            and os.path.dirname(paths[0]) == os.path.dirname(paths[1])
        ):
            message = f"would be overwritten, but `{option} {paths[0]} {paths[1]}` looks like an expanded wildcard"
            hint = f"name a new output; to replace this file, write {option}={paths[0]}"
            raise DarknetError(message, paths[0], hint=hint)


def _assign_files_by_suffix(args: argparse.Namespace) -> None:
    """Assign the .data file, the cfg and the weights by their suffixes, as hank-ai's fork does."""
    paths = [path for path in (args.data, args.cfg, args.weights) if path]
    path_by_suffix = {os.path.splitext(path)[1]: path for path in paths}
    if len(path_by_suffix) == len(paths) and {".data", ".cfg"} <= path_by_suffix.keys():
        args.data, args.cfg = path_by_suffix.pop(".data"), path_by_suffix.pop(".cfg")
        args.weights = next(iter(path_by_suffix.values()), None)


def resolve_device(args: argparse.Namespace) -> None:
    """Set `args.device` from -i or -gpus, and `args.gpus` to None unless they exist; -nogpu and --device override."""
    gpus, args.gpus = args.gpus, None
    if gpus and args.device == "auto":
        from darknet_py.factory import resolve_gpu_index

        args.device = resolve_gpu_index(max(gpus))
        if args.device not in ("auto", "cpu"):
            args.device, args.gpus = f"cuda:{gpus[0]}", gpus


def load_model(args: argparse.Namespace, names: Any = None) -> Model:
    """Load the model that the arguments name, and log its device and settings."""
    from darknet_py.factory import describe_model, load

    if args.weights is None and ProjectLayout.find(Path(args.cfg)):
        args.weights = zoo.resolve_model_files(args.cfg)[1]
        if args.weights:
            logger.info(f"Using {args.weights}")
    model = load(
        args.cfg,
        args.weights,
        names,
        dialect=args.dialect,
        size=args.size,
        fitting=args.fitting,
        device=args.device,
        precision=args.precision,
    )
    logger.info(describe_model(model, args.dialect_flag and f"{args.dialect_flag} is that fork's flag"))
    return model


def print_json(result: Any) -> None:
    """Print `result` as indented JSON."""
    print(json.dumps(result, indent=2, allow_nan=False))
