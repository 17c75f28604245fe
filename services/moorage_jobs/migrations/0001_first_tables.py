"""The first tables of the jobs service."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=True),
        sa.Column("fleet_id", sa.Text(), nullable=True),
        sa.Column("event", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("events_by_fleet", "events", ["fleet_id", "id"], unique=False)
    op.create_index("events_by_run", "events", ["run_id", "id"], unique=False)
    op.create_table(
        "gangs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.Column("wait", sa.LargeBinary(), nullable=True),
        sa.Column("trouble", sa.LargeBinary(), nullable=True),
        sa.Column("run", sa.LargeBinary(), nullable=False),
        sa.Column("placement", sa.LargeBinary(), nullable=False),
        sa.Column("wait_until", sa.Double(), nullable=True),
        sa.Column("provisioning", sa.Boolean(), nullable=False),
        sa.Column("cause", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "gangs_unfinished",
        "gangs",
        ["project"],
        unique=False,
        sqlite_where=sa.text("finished_at IS NULL"),
        postgresql_where=sa.text("finished_at IS NULL"),
    )
    op.create_table(
        "replicas",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("alive_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.Column("wait", sa.LargeBinary(), nullable=True),
        sa.Column("trouble", sa.LargeBinary(), nullable=True),
        sa.Column("gang_id", sa.Text(), nullable=False),
        sa.Column("run", sa.LargeBinary(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("job_num", sa.Integer(), nullable=False),
        sa.Column("replica_num", sa.Integer(), nullable=False),
        sa.Column("resources", sa.LargeBinary(), nullable=False),
        sa.Column("sealed_workload", sa.LargeBinary(), nullable=True),
        sa.Column("stage", sa.String(32), nullable=False),
        sa.Column("instance", sa.Text(), nullable=False),
        sa.Column("offer", sa.LargeBinary(), nullable=True),
        sa.Column("share", sa.LargeBinary(), nullable=True),
        sa.Column("started_at", sa.Double(), nullable=True),
        sa.Column("cause", sa.LargeBinary(), nullable=True),
        sa.Column("abort", sa.Boolean(), nullable=False),
        sa.Column("gone_at", sa.Double(), nullable=True),
        sa.Column("exit_code", sa.Integer(), nullable=True),
        sa.Column("log_size", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(
            ["gang_id"],
            ["gangs.id"],
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("jobs_by_gang", "jobs", ["gang_id"], unique=False)
    op.create_index(
        "jobs_unfinished",
        "jobs",
        ["project"],
        unique=False,
        sqlite_where=sa.text("finished_at IS NULL"),
        postgresql_where=sa.text("finished_at IS NULL"),
    )
