"""The commands that administer a server's store: migrations, backups, storage and keys."""

from pathlib import Path
from typing import Annotated

import typer

from kansmith.cli.store import exit_on_store_error, open_store

app = typer.Typer()
keys_app = typer.Typer(help="Manage keys and workspaces in the server's own database.")
app.add_typer(keys_app, name="keys")


@app.command()
def migrate() -> None:
    """Create the tables, or bring them up to this version."""
    open_store(migrate=True)
    typer.echo("The database is up to date.")


@app.command()
def backup(directory: Path) -> None:
    """Copy the database and the files into a new directory. The server may keep running."""
    store = open_store()
    from kan_store.backup import create_backup

    with exit_on_store_error():
        missing_blobs = create_backup(store, directory)
    _report_missing_files(missing_blobs, "the file storage")
    typer.echo(f"Backed up to {directory}.")


@app.command()
def restore(directory: Path) -> None:
    """Load a backup into an empty database and its storage, of either kind."""
    store = open_store(migrate=True)
    from kan_store.backup import restore_backup

    with exit_on_store_error():
        missing_blobs = restore_backup(directory, store)
    _report_missing_files(missing_blobs, "the backup")
    typer.echo(f"Restored from {directory}.")


@app.command()
def claim_storage() -> None:
    """Make this database the owner of the file storage, after retiring the previous one.

    Workers then delete the files of this database's workspaces that it does not refer to.
    """
    store = open_store(migrate=True)
    from kan_store import ownership

    with exit_on_store_error():
        ownership.claim_storage(store.database, store.blobs)
    typer.echo("The file storage now belongs to this database.")


def _report_missing_files(names: list[str], source: str) -> None:
    for name in names:
        typer.echo(f"Warning: {name} is missing from {source}.", err=True)
    if names:
        typer.echo(
            "All else was copied. Recover each missing file from an earlier backup, or delete its "
            "dataset or model.",
            err=True,
        )


@keys_app.command("create")
def create_key(
    workspace: Annotated[str, typer.Option(help="Created if it does not exist.")] = "default",
    name: Annotated[str | None, typer.Option(help="What the key is for.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Read and predict only.")] = False,
    operator: Annotated[bool, typer.Option("--operator", help="May also read /metrics.")] = False,
) -> None:
    """Print a new key. It cannot be shown again."""
    store = open_store(migrate=True)
    from kan_store import keys, tables

    secret = keys.generate_secret()
    with store.database.write() as session:
        workspace_id = keys.get_or_create_workspace(session, workspace).id
        access: tables.Access = "read" if read_only else "write"
        keys.add_key(session, workspace_id, secret, access, name, operator=operator)
    typer.echo(secret)


@keys_app.command("list")
def list_keys() -> None:
    """List the keys of all workspaces: id, workspace, access, name, and `operator` if set."""
    store = open_store()
    from kan_store import keys

    with store.database.read() as session:
        for key, workspace in keys.list_keys(session):
            access = "revoked" if key.revoked_at else key.access
            role = "\toperator" if key.operator else ""
            typer.echo(f"{key.id}\t{workspace}\t{access}\t{key.name or ''}{role}")


@keys_app.command("revoke")
def revoke_key(key_id: str) -> None:
    """Stop a key from working, within a second."""
    store = open_store()
    from kan_store import keys, tables

    with store.database.write() as session:
        key = session.get(tables.Key, key_id)
        if key is None:
            raise SystemExit("No key has this id. `kansmith keys list` shows the ids.")
        keys.revoke_key(key)
