"""Commands about a whole store: serve, status, mb, rb, bench."""

import logging
import math
import shlex
import signal
import sys
import time
from pathlib import Path

import click

from stoker.cli.output import counted, dry_run_option, json_option, say, say_json, say_json_list, say_table, size
from stoker.client.store import connect
from stoker.client.urls import SCHEME, Url
from stoker.errors import Conflict, InvalidInput


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--nodes", type=click.IntRange(1, 256), help="How many nodes. [default: as many as it has, or 1]")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=7420, show_default=True, help="0 picks a free one.")
def serve(directory: Path, nodes: int | None, host: str, port: int) -> None:
    """Serve the store in DIRECTORY until stopped.

    \b
    stoker serve /data/store --nodes 6 &
    source /data/store/env
    """
    from stoker.deploy.supervisor import Supervisor

    def stop(number: int, frame: object) -> None:
        for name in stops:
            signal.signal(name, signal.SIG_IGN)
        sys.exit(0)

    logging.basicConfig(format="stoker: %(message)s")
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
    stops = [signal.SIGTERM, signal.SIGINT, *hang_up]
    for name in stops:
        signal.signal(name, stop)
    with Supervisor(directory, nodes, host, port) as supervisor:
        say(f"serving {supervisor.directory.path} at {supervisor.location} with {counted(supervisor.nodes, 'node')}")
        say(f"to use it: source {shlex.quote(str(supervisor.directory.path / 'env'))}")
        sys.stdout.flush()
        while True:
            time.sleep(1)  # not signal.pause(), which would miss a signal that another thread received


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the nodes, the blocks and anything that needs attention."""
    store = connect()
    found = store.status()
    if as_json:
        say_json(found)
        return
    say_table(
        [
            ("store", store.location),
            ("code", found.code),
            ("data", f"{counted(found.objects, 'object')} in {counted(found.buckets, 'bucket')}"),
            ("bytes", f"{size(found.bytes.logical)} logical, {size(found.bytes.stored)} stored"),
            ("blocks", f"{found.blocks.total:,} total, {found.blocks.degraded:,} degraded, {found.blocks.lost:,} lost"),
        ]
    )
    say("")
    rows = [(n.id[:8], n.state, n.address, str(n.pid), size(n.free_bytes), n.path) for n in found.nodes]
    say_table([("NODE", "STATE", "ADDRESS", "PID", "FREE", "PATH"), *rows])
    say("")
    for line in [f"finding: {finding}" for finding in found.findings] or ["no findings"]:
        say(line)
    for note in found.notes:
        say(f"note: {note}")


def _bucket_name(text: str) -> str:
    url = Url.parse(text if "://" in text else SCHEME + text)
    if url.key or url.snapshot:
        raise InvalidInput(f"{text} is more than a bucket; write {SCHEME}{url.bucket}")
    return url.bucket


@click.command()
@click.argument("bucket")
@click.option("--code", metavar="K+M", help="The erasure code, such as 10+4. [default: by the number of nodes]")
@click.option("-p", "--exist-ok", is_flag=True, help="Succeed if the bucket exists.")
def mb(bucket: str, code: str | None, exist_ok: bool) -> None:
    """Make a bucket.

    \b
    stoker mb stoker://data
    """
    name = _bucket_name(bucket)
    connect().create_bucket(name, exist_ok, code=code)
    say(f"{SCHEME}{name}")


@click.command()
@click.argument("bucket")
@click.option("-f", "--force", is_flag=True, help="Delete its objects and snapshots with it.")
@dry_run_option
def rb(bucket: str, force: bool, dry_run: bool) -> None:
    """Remove an empty bucket."""
    name, store = _bucket_name(bucket), connect()
    snapshots = len(store.bucket(name).snapshots())
    objects = sum(info.objects for info in store.buckets() if info.name == name)
    contents = f"{counted(objects, 'object')} and {counted(snapshots, 'snapshot')}"
    if (objects or snapshots) and not force:
        raise Conflict(f"the bucket {name!r} is not empty: it has {contents}; add --force to delete them with it")
    if not dry_run:
        store.delete_bucket(name, force=force)
    say(f"{'would delete' if dry_run else 'deleted'} {SCHEME}{name}" + (f", with {contents}" if force else ""))


@click.command()
@click.option("--scale", type=click.FloatRange(0.01, 100), default=0.25, show_default=True, help="1 writes 1.6 GB.")
@json_option
def bench(scale: float, as_json: bool) -> None:
    """Measure the store from this host, in a temporary bucket."""
    from stoker.bench.workloads import run_in

    if math.isnan(scale):
        raise InvalidInput("--scale must be a number")
    figures = run_in(connect(), scale)
    if as_json:
        say_json_list({"work": f.work, "value": f.value, "unit": f.unit} for f in figures)
    for figure in figures:
        say(f"{figure.work:<24}{figure.value:>12,.0f} {figure.unit}")
        sys.stdout.flush()


COMMANDS = [serve, status, mb, rb, bench]
