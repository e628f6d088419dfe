-- A database as version 0.1.0 left it, after one weight update. Never edit this.
CREATE TABLE control (
	id INTEGER NOT NULL, 
	run VARCHAR(32), 
	state JSON NOT NULL, 
	operation VARCHAR(32), 
	PRIMARY KEY (id)
);
INSERT INTO "control" VALUES(1,'run','{"database": "aa57d5816d724c498cd72dc6e7044083", "revision": 2, "epoch": 1, "generation": 1, "cleared": {"device": 2, "host": 2, "store": 2}, "recomputed": 2, "aborted": 0, "transfers_paused": false, "paused": true, "asleep": [], "sleep_level": 1, "weights": {"digest": "digest", "version": "step 7 \ud83e\udd8a", "source": "folder"}, "preparing": null}',NULL);
CREATE TABLE operations (
	number INTEGER NOT NULL, 
	id VARCHAR(32) NOT NULL, 
	kind VARCHAR(32) NOT NULL, 
	arguments JSON NOT NULL, 
	owner VARCHAR(32) NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	error TEXT, 
	started_at DOUBLE NOT NULL, 
	finished_at DOUBLE, 
	PRIMARY KEY (number), 
	UNIQUE (id)
);
INSERT INTO "operations" VALUES(1,'aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','weights','{"model": "folder"}','bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb','done',NULL,1.79819823171852731708e+09,1.79819823172591543194e+09);
CREATE TABLE sluice_schema (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT sluice_schema_pkc PRIMARY KEY (version_num)
);
INSERT INTO "sluice_schema" VALUES('control');
