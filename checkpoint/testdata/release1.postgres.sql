CREATE TABLE couchflow_checkpoints (job_id text NOT NULL, epoch bigint NOT NULL, checkpoint text NOT NULL, PRIMARY KEY (job_id));
INSERT INTO couchflow_checkpoints VALUES ('orders', 1798171030000000, '{"version":1,"job_id":"orders","position":"12-g1AAAA","feed":"orders","instance":"1798171022","lineage":5,"epoch":1798171030000000,"saved_at":"2026-12-25T04:00:00Z"}');
INSERT INTO couchflow_checkpoints VALUES ('restarted', 2, '{"version":1,"job_id":"restarted","position":"","from_beginning":true,"epoch":2,"saved_at":"2026-12-25T04:00:00Z"}');
CREATE TABLE couchflow_leases (job_id text NOT NULL, epoch bigint NOT NULL, ends_at timestamp with time zone NOT NULL, PRIMARY KEY (job_id));
INSERT INTO couchflow_leases VALUES ('orders', 1798171030000000, '2026-12-31 12:40:33.505094+00');
