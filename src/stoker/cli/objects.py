"""Commands about objects: ls, stat, du, cat, cp, mv, rm."""

import click
from msgspec.structs import asdict

from stoker.cli.output import (
    counted,
    dry_run_option,
    json_option,
    moment,
    reporting,
    say,
    say_json,
    say_json_list,
    say_table,
    size,
)
from stoker.client.store import Store, connect, view_of
from stoker.client.urls import SCHEME, Url
from stoker.client.view import Prefix
from stoker.transfer import rollback
from stoker.transfer.copy import Transfer, delete
from stoker.transfer.folder import PIPE
from stoker.transfer.objects import only_object, select, select_objects
from stoker.transfer.place import Summary

_recursive_option = click.option("-r", "--recursive", is_flag=True, help="Take all that is under it.")


@click.command()
@click.argument("url", required=False)
@_recursive_option
@click.option("--versions", is_flag=True, help="List every version in the bucket's history, at all levels.")
@json_option
def ls(url: str | None, recursive: bool, versions: bool, as_json: bool) -> None:
    """List the buckets, or what is under URL.

    \b
    stoker ls
    stoker ls -r stoker://data/images
    """
    store = connect()
    if versions:
        _list_versions(store, url, as_json)
        return
    if url in (None, SCHEME):
        if as_json:
            say_json_list(store.buckets())
        else:
            for bucket in store.buckets():
                say(f"{moment(bucket.created)}  {size(bucket.bytes):>10}  {SCHEME}{bucket.name}")
        return
    parsed = Url.parse(url or "")
    entries = select(view_of(store, parsed), parsed, "" if recursive else "/")
    if as_json:
        say_json_list({"key": e.key, "prefix": True} if isinstance(e, Prefix) else asdict(e) for e in entries)
        return
    for entry in entries:
        details = "" if isinstance(entry, Prefix) else f"{moment(entry.modified)}  {size(entry.size):>10}"
        say(f"{details:<31}  {entry.key}")


def _list_versions(store: Store, url: str | None, as_json: bool) -> None:
    if not url or (parsed := Url.parse(url)).snapshot:
        raise click.UsageError("--versions needs a URL in a bucket, with no snapshot.")
    found = rollback.versions(store.bucket(parsed.bucket), parsed)
    if as_json:
        say_json_list(map(asdict, found))
        return
    for info in found:
        until = "current" if info.ended is None else f"until {moment(info.ended)}"
        say(f"{moment(info.modified)}  {until:<25}  {size(info.size):>10}  {info.version}  {info.key}")


@click.command()
@click.argument("url")
@json_option
def stat(url: str, as_json: bool) -> None:
    """Describe an object."""
    parsed = Url.parse(url)
    info = only_object(view_of(connect(), parsed), parsed)
    if as_json:
        say_json(asdict(info))
        return
    say_table(
        [
            ("key", info.key),
            ("size", f"{info.size} ({size(info.size)})"),
            ("modified", moment(info.modified)),
            ("version", info.version),
            *([] if info.crc32c is None else [("crc32c", f"{info.crc32c:08x}")]),
            *([] if info.validator is None else [("at the origin", info.validator)]),
            *(("metadata", f"{name}={value}") for name, value in info.metadata.items()),
        ]
    )


@click.command()
@click.argument("url", required=False)
@json_option
def du(url: str | None, as_json: bool) -> None:
    """Add up the objects under URL, or in the whole store."""
    store, total = connect(), Summary()
    if url in (None, SCHEME):
        buckets = store.buckets()
        total = Summary(sum(bucket.objects for bucket in buckets), sum(bucket.bytes for bucket in buckets))
    else:
        parsed = Url.parse(url or "")
        for info in select_objects(view_of(store, parsed), parsed):
            total.done(info.key, info.size)
    if as_json:
        say_json({"objects": total.objects, "bytes": total.bytes})
    else:
        say(f"{size(total.bytes)} in {counted(total.objects, 'object')}")


@click.command()
@click.argument("urls", nargs=-1, required=True)
def cat(urls: tuple[str, ...]) -> None:
    """Write objects to standard output."""
    with reporting("copy", "copied", dry_run=False, as_json=False, quiet=True) as summary:
        Transfer(connect(), summary).run([str(Url.parse(url)) for url in urls], PIPE)


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("destination")
@_recursive_option
@dry_run_option
@json_option
def cp(sources: tuple[str, ...], destination: str, recursive: bool, dry_run: bool, as_json: bool) -> None:
    """Copy files and objects. With -r, what is under a source goes under DESTINATION, so a repeat never nests.

    \b
    stoker cp -r ./images stoker://data/images
    stoker cp stoker://data/notes.txt .
    tar c logs | stoker cp - stoker://data/logs.tar
    """
    with reporting("copy", "copied", dry_run=dry_run, as_json=as_json, quiet=destination == PIPE) as summary:
        Transfer(connect(), summary, recursive=recursive, dry_run=dry_run).run(sources, destination)


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("destination")
@_recursive_option
@dry_run_option
@json_option
def mv(sources: tuple[str, ...], destination: str, recursive: bool, dry_run: bool, as_json: bool) -> None:
    """Move files and objects. A source is deleted only once its copy is durable.

    \b
    stoker mv -r stoker://data/incoming stoker://data/train
    """
    with reporting("move", "moved", dry_run=dry_run, as_json=as_json) as summary:
        Transfer(connect(), summary, recursive=recursive, move=True, dry_run=dry_run).run(sources, destination)


@click.command()
@click.argument("urls", nargs=-1, required=True)
@_recursive_option
@dry_run_option
@json_option
def rm(urls: tuple[str, ...], recursive: bool, dry_run: bool, as_json: bool) -> None:
    """Delete objects.

    \b
    stoker rm -r --dry-run stoker://data/tmp
    """
    store = connect()
    with reporting("delete", "deleted", dry_run=dry_run, as_json=as_json) as summary:
        for url in [Url.parse(url) for url in urls]:
            delete(store, url, summary, recursive=recursive, dry_run=dry_run)


COMMANDS = [ls, stat, du, cat, cp, mv, rm]
