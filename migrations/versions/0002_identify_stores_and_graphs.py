"""Give the installation an id, and record what the cache and repeated requests are matched by."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_COLUMNS = (
    ("models", "graph_sha256", sa.Text()),
    ("attempts", "claim_sha256", sa.Text()),
    ("builds", "model_name", sa.Text()),
)


def upgrade() -> None:
    op.create_table(
        "installation",
        sa.Column("id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_installation")),
    )
    for table, name, kind in _COLUMNS:
        op.add_column(table, sa.Column(name, kind))
    op.create_index(op.f("ix_attempts_claim_sha256"), "attempts", ["claim_sha256"])
    op.execute(
        "UPDATE builds SET model_name = "
        "(SELECT models.name FROM jobs JOIN models ON models.id = jobs.model_id WHERE jobs.id = builds.job_id)"
    )
    op.execute("UPDATE jobs SET cache_key = NULL")  # the server works out missing keys when it starts


def downgrade() -> None:
    op.drop_index(op.f("ix_attempts_claim_sha256"), "attempts")
    for table, name, _ in _COLUMNS:
        op.drop_column(table, name)
    op.drop_table("installation")
