"""Brings a database up to the current schema."""

import secrets
from collections.abc import Callable
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.util import CommandError
from sqlalchemy import Connection, select

from engine_service.errors import ServiceError
from engine_service.store.database import Database, take_turns
from engine_service.store.tables import InstallationRow


def _alembic_config() -> Config:
    package_dir = Path(__file__).resolve().parent.parent
    installed, in_checkout = package_dir / "migrations", package_dir.parent / "migrations"
    config = Config()
    config.set_main_option("script_location", str(installed if installed.is_dir() else in_checkout).replace("%", "%%"))
    return config


def stored_revision(connection: Connection) -> str | None:
    """Returns the last migration that the database has had, or None if it holds no installation."""
    return MigrationContext.configure(connection).get_current_revision()


def upgrade_schema(database: Database) -> str:
    """Applies the missing migrations, and returns the installation's id."""
    with database.write() as session:
        take_turns(session, "migrations")  # replicas may start together
        migrate(command.upgrade, session.connection(), "head")
        if (installation_id := session.scalar(select(InstallationRow.id))) is None:
            session.add(InstallationRow(id=(installation_id := secrets.token_hex(16))))
        return installation_id


def migrate(direction: Callable[[Config, str], None], connection: Connection, revision: str) -> None:
    """Runs Alembic's `upgrade` or `downgrade` to the revision, inside the connection's transaction."""
    config = _alembic_config()
    config.attributes["connection"] = connection
    try:
        direction(config, revision)
    except CommandError as error:
        raise ServiceError(
            "database-too-new",
            f"The database was written by a newer release ({error}).",
            "Run that release, or restore a backup made before the upgrade.",
        ) from error
