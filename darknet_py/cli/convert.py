"""The `convert` command."""

from argparse import Namespace

from darknet_py.weights.ports import PORTS

from .arguments import Command, CommandParser, print_json


class ConvertCommand(Command):
    """Convert a PyTorch port's checkpoint to a .weights file, with a cfg that reproduces the port's outputs.

    Example:
      darknet-py convert checkpoints/yolov3_ckpt_99.pth config/yolov3-custom.cfg --out birds.weights
    """

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("checkpoint", help="a .pt or .pth file")
        parser.add_argument("cfg", help="the cfg that the port trained with")
        parser.add_argument("--out", metavar="WEIGHTS", help="default: ./CHECKPOINT-darknet.weights")
        parser.add_argument("--port", choices=PORTS, help="required if it cannot be inferred from the checkpoint")
        parser.add_json_option()

    def run(self, args: Namespace) -> None:
        from darknet_py.weights import convert as checkpoints

        conversion = checkpoints.convert(args.checkpoint, args.cfg, args.out, port=args.port)
        if args.json:
            return print_json(
                {
                    "cfg": str(conversion.cfg),
                    "weights": str(conversion.weights),
                    "port": conversion.port,
                    "changes": conversion.changes,
                    "differences": conversion.differences,
                }
            )
        print(f"Saved {conversion.weights} and {conversion.cfg}. Use the two together.")
        print(f"So that Darknet computes what {conversion.port} did:", *conversion.changes, sep="\n  ")
