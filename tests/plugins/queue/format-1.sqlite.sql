CREATE TABLE ackwire_contents (
        id INTEGER PRIMARY KEY,
        format TEXT NOT NULL,
        given_priority SMALLINT,
        headers TEXT,
        envelope TEXT,
        key BLOB,
        body BLOB
    );
INSERT INTO "ackwire_contents" VALUES(2,'other',0,'[["text","\u00e9"],["binary","/w==","base64"]]',NULL,X'6B',X'77616974696E67');
INSERT INTO "ackwire_contents" VALUES(3,'other',NULL,NULL,NULL,NULL,X'6C6561736564');
INSERT INTO "ackwire_contents" VALUES(4,'other',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "ackwire_contents" VALUES(5,'xml',NULL,NULL,'{"message_type": "big"}',NULL,X'3C6269672F3E202020202020202020202020202020202020202020202020');
CREATE TABLE ackwire_format (version INTEGER NOT NULL);
INSERT INTO "ackwire_format" VALUES(1);
CREATE TABLE ackwire_interchanges (
        queue BIGINT NOT NULL,
        place BIGINT NOT NULL,
        digest BIGINT NOT NULL,
        PRIMARY KEY (queue, place)
    );
INSERT INTO "ackwire_interchanges" VALUES(2,1,6956399761494028989);
CREATE TABLE ackwire_messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        queue BIGINT NOT NULL,
        arrived_at BIGINT NOT NULL,
        size INTEGER NOT NULL,
        size_group SMALLINT NOT NULL,
        priority SMALLINT NOT NULL,
        state SMALLINT NOT NULL DEFAULT 0,
        deliveries INTEGER NOT NULL DEFAULT 0,
        due_at BIGINT,
        holder BIGINT,
        not_before BIGINT
    );
INSERT INTO "ackwire_messages" VALUES(2,2,1700000000000000,7,0,0,0,0,NULL,NULL,NULL);
INSERT INTO "ackwire_messages" VALUES(3,2,1700000000000000,6,0,3,2,1,1700000030000000,77,NULL);
INSERT INTO "ackwire_messages" VALUES(4,2,1700000000000000,0,0,3,1,1,1700000060000000,NULL,NULL);
INSERT INTO "ackwire_messages" VALUES(5,2,1700000000000000,30,3,3,0,0,NULL,NULL,NULL);
CREATE TABLE ackwire_queues (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL UNIQUE,
        settings TEXT NOT NULL,
        revision BIGINT NOT NULL DEFAULT 0,
        regroup_after BIGINT
    );
INSERT INTO "ackwire_queues" VALUES(2,'documents','{"size_limits": {"edifact": [100, 1000, 5000], "xml": [10, 20, 30], "other": [100, 1000, 5000]}, "priorities": [{"priority": "high", "sender": "VIP"}]}',0,NULL);
CREATE TABLE ackwire_services (
        holder BIGINT PRIMARY KEY,
        queue BIGINT NOT NULL,
        name TEXT NOT NULL,
        size_groups INTEGER NOT NULL,
        duplicate_window INTEGER NOT NULL,
        alive_until BIGINT NOT NULL
    );
INSERT INTO "ackwire_services" VALUES(77,2,'dead',15,10,1700000030000000);
CREATE INDEX ackwire_waiting
        ON ackwire_messages (queue, size_group, priority, id) WHERE due_at IS NULL;
CREATE INDEX ackwire_due
        ON ackwire_messages (queue, state, size_group, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX ackwire_digests ON ackwire_interchanges (digest);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('ackwire_queues',2);
INSERT INTO "sqlite_sequence" VALUES('ackwire_messages',5);
