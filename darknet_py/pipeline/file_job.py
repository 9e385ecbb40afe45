"""Run image and video files as a `Job`: sharded among processes, and resumable."""

import itertools
import os
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from darknet_py.distributed import init_job_processes, is_single_process
from darknet_py.job import Entry, Job, split_into_chunks

from .result import ImageReloader, Result
from .sources import Source

if TYPE_CHECKING:
    from .run import SourceRun


def run_file_job(run: "SourceRun", sources: Sequence[Source], options: object) -> Generator[Result]:
    """Yield every source's results in order on rank 0. Each rank saves the output files of its own sources."""
    chunks = _split_sources(sources, run.track)
    if len(chunks) < 2 and is_single_process():  # there is nothing to divide or to resume
        return run.iterate_results([sources])
    return _run_job(run, sources, chunks, options)


def _run_job(run: "SourceRun", sources: Sequence[Source], chunks: list[range], options: object) -> Generator[Result]:
    reloader = ImageReloader()
    with init_job_processes() as context:
        job = Job(run.model, context, [source.location for source in sources], chunks, options)
        with closing(job.run_shard(partial(_run_chunks, run, sources), lambda: run.input_errors.error_count)) as shard:
            for index, detections, frame, timestamp, seconds, _ in job.gather_entries(shard):
                load_image = partial(reloader.load_image, sources[index], frame)
                yield Result(sources[index], frame, timestamp, detections, seconds, load_image)
        run.input_errors.error_count = sum(job.all_gather(run.input_errors.error_count))
    job.remove_progress()
    if context.is_main_process:  # if another rank exited with an error first, torchrun would truncate rank 0's output
        run.input_errors.raise_if_failed()


def _split_sources(sources: Sequence[Source], track: bool) -> list[range]:
    """Split `sources` into chunks. A video is one chunk, and so is a directory of images that is tracked."""

    def get_group_key(index: int) -> int | str | None:
        if sources[index].source_type != "image":
            return index
        return os.path.dirname(sources[index].location) if track else None

    chunks, start = [], 0
    for _, indices in itertools.groupby(range(len(sources)), get_group_key):
        stop = max(indices) + 1
        chunks += [range(start, stop)] if track else split_into_chunks(start, stop)
        start = stop
    return chunks


def _run_chunks(run: "SourceRun", sources: Sequence[Source], chunks: list[range]) -> Generator[Entry]:
    """Detect and save. With tracking each chunk is its own list, so that no two share a tracker."""
    chunk_lists = [[chunk] for chunk in chunks] if run.track else [chunks]
    source_lists = ([sources[index] for chunk in chunk_list for index in chunk] for chunk_list in chunk_lists)
    indices, index = itertools.chain.from_iterable(chunks), None
    with closing(run.iterate_results(source_lists, raise_if_skipped=False)) as results:
        for result in results:
            while index is None or sources[index] is not result.source:  # passes over the unreadable files
                index = next(indices)
            output_paths = run.outputs.list_output_paths(result)
            yield Entry(index, result.found, result.frame, result.time, result.seconds, output_paths)
