"""The `darknet-py` entry point: command dispatch and error reporting."""

import difflib
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module

from darknet_py import __version__
from darknet_py.backends.llvm.openmp import set_thread_count
from darknet_py.errors import DarknetError, format_error, redact_urls
from darknet_py.training.launcher import get_local_device, launch_processes
from darknet_py.utils.extras import explain_missing_package
from darknet_py.utils.overwrite import check_overwrite, make_signature_matcher
from darknet_py.utils.shell import format_command_line
from darknet_py.utils.signals import get_exit_status, stop_on_signals

from .arguments import Command, resolve_device
from .flags import FLAGS, REFUSED_COMMANDS, get_flag_name

# --help heading -> command name -> ("module:class", summary). A module is imported only when its command runs.
COMMAND_GROUPS = {
    "Run a model": {
        "detect": ("detect:DetectCommand", "detect objects in images, directories, videos or a camera"),
        "classify": ("classify:ClassifyCommand", "predict the classes of images"),
    },
    "Prepare data and train": {
        "init": ("project:InitCommand", "create a training project from a labelled data set"),
        "check": ("project:CheckCommand", "list a data set's problems, and show an augmented batch"),
        "train": ("train:ProjectTrainCommand", "train a project, or resume its run"),
        "prune": ("prune:PruneCommand", "make a trained project smaller and faster, by removing filters"),
        "detector train": ("train:DetectorTrainCommand", "train a detector from a .data file and a cfg"),
        "classifier train": ("train:ClassifierTrainCommand", "train a classifier from a .data file and a cfg"),
        "detector calc_anchors": ("evaluate:CalcAnchorsCommand", "fit anchors to the training boxes"),
        "scenes": ("train:ScenesCommand", "generate a labelled data set of shapes on clutter"),
    },
    "Evaluate and verify": {
        "map": ("score:MapCommand", "score models on a project or on any labelled data set"),
        "detector map": ("evaluate:DetectorMapCommand", "compute mAP, or the COCO metrics, on a .data file"),
        "detector valid": ("evaluate:DetectorValidCommand", "write detections as COCO or VOC results"),
        "detector recall": ("evaluate:DetectorRecallCommand", "compute class-agnostic recall"),
        "classifier valid": ("evaluate:ClassifierValidCommand", "measure top-1 and top-k accuracy"),
        "compare": ("compare:CompareCommand", "check a model against C Darknet, layer by layer"),
    },
    "Inspect, download and convert models": {
        "info": ("network:InfoCommand", "print a network's layers, parameters and BFLOPs"),
        "download": ("download:DownloadCommand", "fetch published models by name, or list the names"),
        "export": ("export:ExportCommand", "write a model as an ONNX file"),
        "convert": ("convert:ConvertCommand", "convert a PyTorch port's checkpoint to a .weights file"),
        "partial": ("network:PartialCommand", "extract a backbone from a weights file"),
    },
    "Measure speed": {
        "bench": ("bench:BenchCommand", "time a model on this machine, by stage and by layer"),
        "speed": ("bench:SpeedCommand", "time a network's forward pass"),
        "ops": ("network:OpsCommand", "count a network's floating point operations"),
    },
    "Run a model with Darknet's syntax and output": {
        "detector test": (
            "detector:DetectorTestCommand",
            "detect objects in one image, or in each path on standard input",
        ),
        "detector demo": ("detector:DetectorDemoCommand", "detect objects in a video or from a camera"),
        "classifier predict": (
            "classify:ClassifierPredictCommand",
            "classify one image, or each path on standard input",
        ),
    },
}
COMMANDS = {name: entry for group in COMMAND_GROUPS.values() for name, entry in group.items()}
_HANK_AI_NAMES = {"calcanchors": "calc_anchors"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0, 1 for a failed check, 2 for invalid input, or 128 + the signal number."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names may be arbitrary bytes, and class names any Unicode
        sys.stdout.reconfigure(errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "replace")
    # By default idle OpenMP threads spin for milliseconds, which starves the active thread under CPU contention.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    handler = _StderrHandler()
    handler.setFormatter(_RedactingFormatter())
    logger = logging.getLogger("darknet_py")
    logger.addHandler(handler)
    logger.setLevel(logging.ERROR if int(os.environ.get("RANK", 0)) else logging.INFO)  # torchrun's rank 0 reports
    try:
        with stop_on_signals(), explain_missing_package():
            exit_code = _dispatch_command(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return exit_code
    except BrokenPipeError:  # as in `| head`
        return 141
    except KeyboardInterrupt as interrupt:
        return get_exit_status(interrupt)
    except DarknetError as error:
        logger.error(error)
    except (MemoryError, RuntimeError) as error:  # torch raises RuntimeError
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        logger.error("out of memory; use a smaller size, or in training more subdivisions")
    except OSError as error:
        logger.error(format_error(error))
    finally:
        logger.removeHandler(handler)
        try:
            sys.stdout.flush()
        except OSError:  # the flush at interpreter exit would fail too, and print a traceback
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 2


def _dispatch_command(argv: list[str]) -> int:
    name, arguments = split_command_name(argv)
    if name not in COMMANDS:
        _print_overview(name, arguments)
        return 0
    command = create_command(name, arguments)
    args = command.parse_arguments()
    if "threads" in args and args.threads:
        set_thread_count(args.threads)
    with _append_to_log(args.log, command) if "log" in args and args.log else nullcontext():
        if "gpus" in args:
            resolve_device(args)
            if args.gpus and (local_device := get_local_device(args.gpus)):
                args.device = local_device
            elif args.gpus and len(args.gpus) > 1 and command.can_distribute(args):
                return launch_processes([*name.split(), *arguments], len(args.gpus))
        return command.run(args) or 0


def create_command(name: str, argv: Sequence[str] = ()) -> Command:
    """Import and instantiate the command `name`, a key of COMMANDS."""
    module_name, class_name = COMMANDS[name][0].split(":")
    command_class: type[Command] = getattr(import_module(f".{module_name}", __name__), class_name)
    return command_class(name, argv)


def split_command_name(argv: Sequence[str]) -> tuple[str, list[str]]:
    """Return the command name (zero to two tokens) and the other arguments. Flags may precede the name."""
    arguments = list(argv)
    name = _pop_positional(arguments)
    if _list_subcommands(name) and (subcommand := _pop_positional(arguments)) not in ("", "help"):
        name = f"{name} {_HANK_AI_NAMES.get(subcommand, subcommand)}"
    return name, arguments


def _list_subcommands(prefix: str) -> list[str]:
    return [name for name in COMMANDS if name.startswith(f"{prefix} ")]


def _pop_positional(arguments: list[str]) -> str:
    """Remove and return the first argument that is neither a flag nor a flag's value."""
    command_tokens = {token for name in COMMANDS for token in name.split()}
    for index, (previous, argument) in enumerate(zip(["", *arguments], arguments)):
        if flag := get_flag_name(previous):
            is_value = FLAGS[flag].parse_value is not None and (previous != "-h" or argument.isdecimal())
        else:
            is_value = previous.startswith("--") and argument not in command_tokens
        if not (is_value or argument.startswith("-")):
            return arguments.pop(index).rstrip("\r")
    return ""


def _print_overview(name: str, arguments: list[str]) -> None:
    """Print the version or the list of commands; raise DarknetError if `name` asks for neither."""
    if name == "version" or (not name and "--version" in arguments):
        return print(__version__)
    if name in REFUSED_COMMANDS:
        raise DarknetError(f"Darknet's command {name!r} is not supported", hint=REFUSED_COMMANDS[name])
    subcommands = _list_subcommands(name)
    if not subcommands and name not in ("", "help"):
        raise DarknetError(f"unknown command {name!r}", hint=_suggest_command(name))
    if not name and arguments and not {"-h", "--help"} & set(arguments):
        raise DarknetError("the command is missing", hint="see darknet-py --help")
    print("usage: darknet-py COMMAND ...\n\nRun, fine-tune and verify Darknet models.")
    for heading, group in COMMAND_GROUPS.items():
        if lines := [f"  {key:23}{summary}" for key, (_, summary) in group.items() if key in (subcommands or group)]:
            print(f"\n{heading}:", *lines, sep="\n")
    print("\n`darknet-py COMMAND --help` gives its options and an example.")


def _suggest_command(name: str) -> str:
    """Return a hint with the commands whose last token is closest to that of `name`: `valid` matches two."""
    prefix, _, last_token = name[:100].lower().rpartition(" ")
    for candidates in (_list_subcommands(prefix), [*COMMANDS, "detector", "classifier"]):
        last_tokens = [candidate.split()[-1] for candidate in candidates]
        if closest := difflib.get_close_matches(last_token, last_tokens, n=1, cutoff=0.7):
            matches = [candidate for candidate, token in zip(candidates, last_tokens) if token == closest[0]]
            return f"did you mean {' or '.join(matches)}?"
    return "see darknet-py --help"


@contextmanager
def _append_to_log(path: str, command: Command) -> Iterator[None]:
    """Append standard output and the log messages to `path`, for hank-ai's -log."""
    check_overwrite(path, file_type=make_signature_matcher("a log of Darknet's", rb"(?i)[^\n]{0,20}darknet[ -]"))
    with open(path, "a", 1, encoding="utf-8", errors="surrogateescape") as file, redirect_stdout(file):
        print("darknet-py", command.name, format_command_line(command.argv))
        logger, handler = logging.getLogger("darknet_py"), logging.StreamHandler(file)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


class _StderrHandler(logging.StreamHandler):
    """Writes each message above the progress bars of a terminal."""

    def handle(self, record: logging.LogRecord) -> bool:
        if not self.stream.isatty():
            return super().handle(record)
        from darknet_py.utils.progress import ProgressBar

        with ProgressBar.external_write_mode(self.stream):
            return super().handle(record)


class _RedactingFormatter(logging.Formatter):
    """Prefixes warnings and errors with their level, and redacts URLs."""

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return level + redact_urls(record.getMessage())
