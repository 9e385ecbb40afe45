"""The `prune` command."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from .arguments import CommandParser
from .train import TrainCommand


class PruneCommand(TrainCommand):
    """Write and train a project with fewer filters: a smaller stock cfg, which is faster in every engine.

    The best weights of PROJECT are its teacher. Ctrl-C saves first, and the same command resumes.

    Example:
      darknet-py prune birds --flops 0.25 --out small-birds
    """

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("project")
        add("--flops", type=float, default=0.25, metavar="FRACTION", help="the fraction to keep (default: 0.25)")
        add("--out", metavar="DIR", help="a new or empty directory (default: ./PROJECT-pruned)")
        add("--epochs", type=float, metavar="N", help="the length of the whole run (default: twice the project's)")
        super().add_arguments(parser)

    def get_train_options(self, args: Namespace) -> dict[str, Any]:
        return {name: getattr(args, name) for name in ("project", "out", "flops", "epochs")}

    def run_training(self, **options: Any) -> None:
        from darknet_py.pruning.run import prune

        report = prune(**options)
        if not int(os.environ.get("RANK", 0)):
            print(f"Wrote {report.project}\n{report}")

    def build_resume_argv(self, args: Namespace, checkpoint: Path) -> list[str]:
        return list(self.argv)
