"""The first schema."""

from pathlib import Path

from alembic import op

revision = "0001"
down_revision = None

# 48 bits of milliseconds, 40 of a counter and 40 of chance. Ids sort in order of creation,
# and are not given twice even after a restore from backup.
NEXT_ID = """
CREATE FUNCTION next_id() RETURNS uuid LANGUAGE sql VOLATILE RETURN encode(
    substring(int8send((date_part('epoch', clock_timestamp()) * 1000)::bigint) FROM 3)
    || substring(int8send(nextval('id_order')) FROM 4)
    || substring(uuid_send(gen_random_uuid()) FROM 12),
    'hex')::uuid
"""

# LZ4 stores a large body several times faster than the default, but a server may lack it.
FAST_COMPRESSION = """
DO $$ BEGIN
    ALTER TABLE events ALTER raw SET COMPRESSION lz4, ALTER item SET COMPRESSION lz4;
    ALTER TABLE batches ALTER raw SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN NULL;
END $$
"""


def upgrade() -> None:
    op.execute("CREATE SEQUENCE id_order")
    op.execute(NEXT_ID)
    op.execute(Path(__file__).with_name("0001_tables.sql").read_text())
    op.execute(FAST_COMPRESSION)
    op.execute("INSERT INTO log DEFAULT VALUES")
