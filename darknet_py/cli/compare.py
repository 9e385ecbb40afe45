"""The `compare` command."""

from argparse import Namespace

from .arguments import Command, CommandParser, print_json
from .values import parse_fraction


class CompareCommand(Command):
    """Run a model as `detect` would and in C Darknet, and report the differences.

    With --darknet, any fork's executable runs, and the detections are compared. Otherwise C's library runs, and each
    layer is compared too. The exit status is 0 if they agree, 1 if they differ, and 2 if this C build cannot verify it.

    Examples:
      darknet-py compare my.cfg my.weights --darknet ~/darknet/darknet --data my.data
      darknet-py compare cfg/yolov3.cfg weights/yolov3.weights --image dog.jpg
      darknet-py compare yolov4-tiny.cfg yolov4-tiny.weights --lib ~/darknet/libdarknet.so --train
    """

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("cfg")
        parser.add_argument("weights", nargs="?", help="default: seeded random values")
        help = "an image; with --darknet also a directory or a .data file (default: a synthetic image)"
        parser.add_argument("--image", "--images", "--data", metavar="PATH", help=help)
        parser.add_argument("--darknet", metavar="PATH", help="the `darknet` executable of any fork, for CPU or GPU")
        parser.add_argument("--lib", help="a CPU build of pjreddie's or AlexeyAB's libdarknet.so (default: Debian's)")
        parser.add_flag("--train", help="also compare the heads' deltas, the gradients and one update")
        parser.add_flag("--uncorrected", help="compare without correcting C's known bugs")
        help = "the score threshold (0.25; with --darknet, 0.05)"
        parser.add_argument("--thresh", type=parse_fraction, help=help)
        parser.add_model_options()
        parser.add_json_option()

    def run(self, args: Namespace) -> int:
        from darknet_py.comparison import run

        report = run.compare(
            args.cfg,
            args.weights,
            args.image,
            corrected=not args.uncorrected,
            lib=args.lib,
            darknet=args.darknet,
            train=args.train,
            thresh=args.thresh,
            size=args.size,
            dialect=args.dialect,
            fitting=args.fitting,
            device=args.device,
            precision=args.precision,
        )
        if args.json:
            print_json(report.to_dict())
        else:
            print(report)
        if report.unverified_reason:
            return 2
        return 0 if report.ok else 1
