"""The catalog's tables. A migration is appended here and never edited once released."""

LIVE = 2**62  # `died` of a version that has not been replaced

MIGRATIONS = [
    f"""
    CREATE TABLE store (
        id BLOB PRIMARY KEY,
        epoch BIGINT NOT NULL,        -- raised when the catalog is restored from a backup
        signing_key BLOB NOT NULL     -- wrapped
    );
    CREATE TABLE keys (
        access_key TEXT PRIMARY KEY,
        secret BLOB NOT NULL,         -- wrapped
        role TEXT NOT NULL,           -- admin, node or member
        builtin BOOLEAN NOT NULL
    );
    CREATE TABLE grants (
        access_key TEXT NOT NULL,
        bucket BLOB NOT NULL,
        access TEXT NOT NULL,         -- read or write
        PRIMARY KEY (access_key, bucket)
    );
    CREATE TABLE nodes (
        id BLOB PRIMARY KEY,
        address TEXT NOT NULL,
        pid BIGINT NOT NULL,
        host TEXT NOT NULL,
        path TEXT NOT NULL,
        device BIGINT NOT NULL,
        free_bytes BIGINT NOT NULL,
        total_bytes BIGINT NOT NULL,
        seen DOUBLE PRECISION NOT NULL,
        gone BOOLEAN NOT NULL
    );
    CREATE TABLE buckets (
        id BLOB PRIMARY KEY,
        name TEXT UNIQUE,             -- NULL once deleted
        created DOUBLE PRECISION NOT NULL,
        code TEXT,
        sequence BIGINT NOT NULL,
        objects BIGINT NOT NULL,
        bytes BIGINT NOT NULL
    );
    CREATE TABLE uploads (
        id BLOB PRIMARY KEY,
        bucket BLOB NOT NULL,
        name BLOB NOT NULL,
        created DOUBLE PRECISION NOT NULL,
        lease BLOB,                   -- of the one very large write that it serves
        ended BOOLEAN NOT NULL
    );
    CREATE INDEX uploads_by_bucket ON uploads (bucket, ended, name);

    -- A version is seen at the sequence numbers from `born` up to, but not at, `died`.
    CREATE TABLE versions (
        space BLOB NOT NULL,          -- its bucket, or the upload that it is a part of
        key BLOB NOT NULL,
        died BIGINT NOT NULL,
        born BIGINT NOT NULL,
        id BLOB NOT NULL,
        size BIGINT,                  -- NULL for a delete marker
        modified DOUBLE PRECISION NOT NULL,
        crc32c BIGINT NOT NULL,
        attributes BLOB,
        PRIMARY KEY (space, key, died)
    ) WITHOUT ROWID;
    CREATE UNIQUE INDEX versions_by_id ON versions (id);
    CREATE INDEX dead_versions ON versions (space, died) WHERE died < {LIVE};
    CREATE TABLE extents (
        version BLOB NOT NULL,
        position BIGINT NOT NULL,
        block BLOB,                   -- the reference that keeps a block
        extent BLOB NOT NULL,
        PRIMARY KEY (version, position)
    ) WITHOUT ROWID;
    CREATE INDEX extents_by_block ON extents (block);

    CREATE TABLE blocks (
        id BLOB PRIMARY KEY,
        bucket BLOB NOT NULL,
        m INTEGER NOT NULL,
        layout BLOB NOT NULL,
        condemned BOOLEAN NOT NULL
    ) WITHOUT ROWID;
    -- Every chunk that a node should have, also one that a layout has stopped naming.
    CREATE TABLE chunks (
        node BLOB NOT NULL,
        id BLOB NOT NULL,
        block BLOB NOT NULL,
        bytes BIGINT NOT NULL,
        condemned BOOLEAN NOT NULL,
        PRIMARY KEY (node, id)
    ) WITHOUT ROWID;

    CREATE TABLE leases (
        id BLOB PRIMARY KEY,
        bucket BLOB NOT NULL,
        access_key TEXT NOT NULL,
        expires DOUBLE PRECISION NOT NULL
    );
    CREATE TABLE holds (
        id BLOB PRIMARY KEY,
        bucket BLOB NOT NULL,
        name TEXT,                    -- of a snapshot; NULL for a pin
        prefix BLOB NOT NULL,
        sequence BIGINT NOT NULL,
        access_key TEXT NOT NULL,
        created DOUBLE PRECISION NOT NULL,
        expires DOUBLE PRECISION,     -- of a pin
        UNIQUE (bucket, name)
    );
    CREATE TABLE receipts (
        id BLOB PRIMARY KEY,
        bucket BLOB NOT NULL,
        time DOUBLE PRECISION NOT NULL,
        receipt BLOB NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX receipts_by_time ON receipts (time);
    """,
]
