"""The `download` command."""

from argparse import Namespace

from darknet_py import zoo
from darknet_py.utils.tables import format_table
from darknet_py.zoo.published import BACKBONES, MODELS

from .arguments import Command, CommandParser, print_json


class DownloadCommand(Command):
    """Fetch published models or backbones before their first use. Without names, list them.

    Example:
      darknet-py download yolov3 darknet53.conv.74 --to weights
    """

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("names", nargs="*", metavar="NAME")
        parser.add_argument(
            "--to", metavar="DIR", help="default: the cache directory, which DARKNET_PY_CACHE overrides"
        )
        parser.add_json_option()

    def run(self, args: Namespace) -> None:
        if args.names:
            paths = [str(path) for name in args.names for path in zoo.download_model(name, args.to)]
            return print_json(paths) if args.json else print("\n".join(paths))
        files = {name: model.weights for name, model in MODELS.items()} | BACKBONES
        if args.json:
            return print_json({name: {"bytes": f.sizes[0], "sha256": f.sha256} for name, f in files.items()})
        rows = [(zoo.DEMO_MODEL_NAME, "", "comes with the package")]
        for name, file in files.items():
            rows.append((name, f"{file.sizes[0] / 1e6:.0f} MB", "" if file.sha256 else "checked by size only"))
        print(format_table(rows, "<><"))
