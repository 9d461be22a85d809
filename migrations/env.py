"""Runs migrations on the connection that `engine_service.store.schema` hands over."""

from alembic import context

from engine_service.store.tables import Base

context.configure(connection=context.config.attributes["connection"], target_metadata=Base.metadata)
with context.begin_transaction():
    context.run_migrations()
