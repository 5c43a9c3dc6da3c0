"""Runs migrations on the connection that `wakeline migrate` hands over."""

from alembic import context

from wakeline.models.tables import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata)
with context.begin_transaction():
    context.run_migrations()
