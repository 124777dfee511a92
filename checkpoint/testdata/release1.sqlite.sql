CREATE TABLE couchflow_checkpoints (job_id TEXT PRIMARY KEY, epoch BIGINT NOT NULL, checkpoint TEXT NOT NULL);
INSERT INTO couchflow_checkpoints VALUES ('orders', 1798171030000000, '{"version":1,"job_id":"orders","position":"12-g1AAAA","feed":"orders","instance":"1798171022","lineage":5,"epoch":1798171030000000,"saved_at":"2026-12-25T04:00:00Z"}');
INSERT INTO couchflow_checkpoints VALUES ('restarted', 2, '{"version":1,"job_id":"restarted","position":"","from_beginning":true,"epoch":2,"saved_at":"2026-12-25T04:00:00Z"}');
