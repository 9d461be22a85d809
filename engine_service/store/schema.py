"""Brings a database up to the current schema."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import text

from engine_service.errors import ServiceError
from engine_service.store.database import Database

_UPGRADE_LOCK_ID = 0x656E67696E65


def alembic_config() -> Config:
    package_dir = Path(__file__).resolve().parent.parent
    installed, in_checkout = package_dir / "migrations", package_dir.parent / "migrations"
    config = Config()
    config.set_main_option("script_location", str(installed if installed.is_dir() else in_checkout).replace("%", "%%"))
    return config


def upgrade_schema(database: Database) -> None:
    with database.write() as session:
        if not database.is_sqlite:  # replicas may start together
            session.execute(text("SELECT pg_advisory_xact_lock(:id)"), {"id": _UPGRADE_LOCK_ID})
        config = alembic_config()
        config.attributes["connection"] = session.connection()
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise ServiceError(
                "database-too-new",
                f"The database was written by a newer release ({error}).",
                "Run that release, or restore a backup made before the upgrade.",
            ) from error
