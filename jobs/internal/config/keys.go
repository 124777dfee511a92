package config

import (
	"time"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

// A node is a block whose keys depend on its own values, or that is merged before it is read.
type node = *settings.Node

// jobKeys are the keys of a job with a gateway and an output. Every job is normalized to them.
type jobKeys struct {
	Name    string      `json:"name" doc:"The job's id. By default output.job_id, or else the engine or mode."`
	Enabled bool        `json:"enabled" default:"true" doc:"A job that is not enabled never starts."`
	Gateway node        `json:"gateway" schema:"gateway"`
	Auth    blocks.Auth `json:"auth"`
	Feed    feedKeys    `json:"changes_feed"`
	Output  node        `json:"output" schema:"output"`
	Mapping node        `json:"mapping" schema:"mapping"`
	systemKeys
}

type systemKeys struct {
	Processing  node           `json:"processing" schema:"processing"`
	Checkpoint  checkpointKeys `json:"checkpoint"`
	Retry       retryKeys      `json:"retry"`
	Verify      verifyKeys     `json:"verify"`
	Shutdown    shutdownKeys   `json:"shutdown"`
	Attachments node           `json:"attachments" schema:"attachments"`
}

type documentKeys struct {
	Type       string     `json:"type" enum:"job"`
	ID         string     `json:"id" doc:"The key of the job's state. In a file, the default is the name."`
	Name       string     `json:"name" doc:"The label on the job's metrics and logs."`
	Enabled    bool       `json:"enabled" default:"true" doc:"A job that is not enabled never starts."`
	Inputs     node       `json:"inputs" items:"input" doc:"One input."`
	Outputs    node       `json:"outputs" items:"output" doc:"One output."`
	OutputType string     `json:"output_type" enum:"rdbms,http,cloud,stdout"`
	Mapping    node       `json:"mapping" schema:"mapping"`
	System     systemKeys `json:"system"`
	State      node       `json:"state" doc:"The job's status, as the API shows it. It is ignored on input."`
}

// entryKeys label an input or an output in the API's lists.
type entryKeys struct {
	ID   string `json:"id" doc:"The entry's id in the API's list."`
	Name string `json:"name" doc:"A label for people."`
}

type inputKeys struct {
	Auth       blocks.Auth `json:"auth" is:"main"`
	Feed       feedKeys    `json:"changes_feed"`
	Processing node        `json:"processing" schema:"processing"`
}

// sourceKeys are the keys of a job's gateway.
type sourceKeys struct {
	gatewayKeys
	originKeys
}

// originKeys make one job read many databases or collections.
type originKeys struct {
	Databases   []string `json:"databases" is:"main" doc:"In place of database: names, or globs such as userdb-*. url is then the server's address."`
	Collections []string `json:"collections" doc:"In place of collection: names or globs, as scope.collection."`
	Parts       int      `json:"parts" default:"1" min:"1" doc:"Splits the databases into this many parts, which can run on different replicas."`
	OnDeleted   string   `json:"on_database_deleted" enum:"keep,remove" default:"keep" doc:"What becomes of the output's copy of one of the databases when that is deleted."`
}

// gatewayKeys say how to reach one keyspace.
type gatewayKeys struct {
	Src        string `json:"src" alias:"source_type" as:"Server" is:"address" doc:"couchdb, sync_gateway, app_services, edge_server, or a driver of the program's. By default the server is asked."`
	URL        string `json:"url" is:"main,address" doc:"The server's address, which may end with the database."`
	Host       string `json:"host" is:"address" doc:"Used as url if url is absent."`
	Database   string `json:"database" is:"main" doc:"The database, unless url ends with its name."`
	Scope      string `json:"scope" is:"main" doc:"The collection's scope, on Couchbase servers."`
	Collection string `json:"collection" is:"main"`
	Origin     string `json:"origin" doc:"The origin that changes carry, by default the keyspace's name."`
	blocks.TLS
}

type feedKeys struct {
	settings.Block
	Mode              string            `json:"feed_type" as:"Feed" enum:"longpoll,normal,continuous,websocket,sse,eventsource" default:"longpoll" is:"main"`
	Since             string            `json:"since" is:"main" doc:"Where the first run starts: a sequence, or now."`
	LiveOnly          bool              `json:"live_only" doc:"Only changes made while the job runs matter, so since now needs no durable checkpoint."`
	IncludeDocs       bool              `json:"include_docs" default:"true" doc:"If false, bodies are fetched in bulk, which is slower."`
	ActiveOnly        bool              `json:"active_only" doc:"Leave earlier deletes out of the first load. Not for CouchDB."`
	Style             string            `json:"style" as:"AllLeaves" enum:"main_only,all_docs" default:"main_only"`
	PageSize          int               `json:"limit" doc:"The most rows in a request, by default 5,000."`
	Heartbeat         time.Duration     `json:"heartbeat_ms" doc:"How long a request waits for a change, by default 10 seconds."`
	Timeout           time.Duration     `json:"timeout_ms" doc:"Like heartbeat_ms. The shorter of the two applies."`
	Silence           time.Duration     `json:"http_timeout_seconds" doc:"How long the server may be silent. heartbeat_ms is lowered to a third of this."`
	PollInterval      time.Duration     `json:"poll_interval_seconds" doc:"The pause of the normal feed, by default 5. With databases, the least time between two looks at one if the server does not announce writes, by default 2."`
	Channels          []string          `json:"channels" is:"main"`
	DocIDs            []string          `json:"doc_ids"`
	Selector          node              `json:"selector" doc:"A CouchDB selector."`
	Filter            string            `json:"filter" doc:"A CouchDB filter function, as design/name. Or _view, with the view's design/name in filter_params.view."`
	FilterParams      map[string]string `json:"filter_params"`
	Revocations       bool              `json:"revocations" doc:"The documents of channels that the user loses are removed from an output that mirrors. If true, every output is told; if false, none is."`
	IncludeDesignDocs bool              `json:"include_design_docs" doc:"Also deliver design documents. It is on by default with the layout couch2pg."`

	IncludePasswordHashes bool `json:"include_password_hashes" doc:"Leave password hashes and salts in the documents of _users."`

	TombstoneLifetime time.Duration `json:"tombstone_lifetime_hours" doc:"How long the server keeps tombstones. A job that was behind for longer verifies its output. By default 72 on Sync Gateway and App Services, and otherwise for ever."`
}

type processingKeys struct {
	settings.Block
	Sequential    bool   `json:"sequential" doc:"Deliver each change alone, in feed order. It is much slower."`
	MaxConcurrent int    `json:"max_concurrent" doc:"Documents at once in each stage. It can only lower the number of batches at once."`
	IgnoreDelete  bool   `json:"ignore_delete" doc:"Send no deletes to the output."`
	IgnoreRemove  bool   `json:"ignore_remove" doc:"Send the output no removals of documents that went out of view."`
	OnUnmatched   string `json:"on_unmatched" enum:"remove,keep" doc:"For a document that stops matching a filter or a mapping. By default an output that mirrors documents removes it, and any other is not told."`
	DryRun        bool   `json:"dry_run" doc:"Read and count, but write nothing."`
	FetchSize     int    `json:"get_batch_number" doc:"Ids in each bulk read, by default 250."`
	BatchSize     int    `json:"batch_size" doc:"The most changes in a write, by default the output's choice."`
	MemoryBudget  int    `json:"memory_budget_bytes" doc:"The most bytes of changes that the job holds in memory, by default 32 MiB."`
}

type checkpointKeys struct {
	settings.Block
	Enabled   bool          `json:"enabled" default:"true" doc:"If false, each start reads from since."`
	Store     string        `json:"store" enum:"state,file,source" doc:"By default file if one is named, else state."`
	File      string        `json:"file" is:"path"`
	ClientID  string        `json:"client_id" doc:"Part of the checkpoint's name, so a new value starts from the beginning."`
	Interval  time.Duration `json:"interval" default:"1" doc:"The minimum seconds between two saves."`
	StartOver bool          `json:"start_over" doc:"Read from the beginning if the source was reset or is another database, where the job would halt."`
}

type backoffKeys struct {
	MaxAttempts int           `json:"max_retries" default:"3" min:"-1" doc:"Attempts, the first included, or -1 for no limit."`
	MinBackoff  time.Duration `json:"backoff_base_seconds" alias:"backoff" default:"1" doc:"For an output to a store, 0.5."`
	MaxBackoff  time.Duration `json:"backoff_max_seconds" default:"30" doc:"For an output to a store, 10."`
}

type retryKeys struct {
	settings.Block
	backoffKeys
	RetryStatuses []int `json:"retry_on_status" doc:"HTTP statuses to retry, beside 408, 425, 429 and most of 5xx."`
}

type verifyKeys struct {
	settings.Block
	Every  time.Duration `json:"every_hours" default:"24" doc:"How often the job compares its output with its source unasked, or 0 for never."`
	Depth  string        `json:"depth" enum:"revisions,contents" default:"revisions" doc:"contents also reads every document, and compares every value."`
	Repair bool          `json:"repair" doc:"Deliver the documents that it finds missing or stale. It never removes those that only the output has."`
}

type shutdownKeys struct {
	DrainTimeout time.Duration `json:"drain_timeout_seconds" alias:"timeout" default:"20" doc:"How long a job that is stopped may go on delivering."`
}

type outputKeys struct {
	Mode           string `json:"mode" is:"address" doc:"The driver, or db with an engine."`
	Engine         string `json:"engine" alias:"provider" is:"address" doc:"The driver, if mode does not name it."`
	JobID          string `json:"job_id" doc:"The job's id, if it has no name."`
	HaltOnFailure  bool   `json:"halt_on_failure" default:"true" is:"main" doc:"If false, a rejected document is dead-lettered, and an outage is retried until it ends. It is false by default with the layout couch2pg."`
	DataError      string `json:"data_error_action" enum:"halt,dlq,skip" is:"main" doc:"For a document that is rejected. By default halt if halt_on_failure, else dlq."`
	OnDelete       string `json:"on_delete" enum:"delete,ignore,tombstone,soft" is:"main" doc:"tombstone is for object stores, and soft for the document table."`
	MappingFile    string `json:"mapping_file" is:"file" doc:"A mapping file, or a directory of them."`
	Format         string `json:"output_format" enum:"json"`
	Retry          node   `json:"retry" schema:"retry"`
	DeadLetterPath string `json:"dead_letter_path" is:"path" doc:"A JSON Lines file for dead letters, in place of the state."`
	DLQ            struct {
		MaxReplays    int           `json:"max_replay_attempts" doc:"Failed replays after which a start leaves an entry alone."`
		Retention     time.Duration `json:"retention_seconds" doc:"Discard entries this long after their last failure. By default they stay."`
		ReplayAtStart bool          `json:"replay_at_start" default:"true"`
		OmitBodies    bool          `json:"omit_bodies" doc:"Keep documents' bodies out of the entries."`
	} `json:"dlq"`
}

// objectKeys are the keys of every output to a store.
type objectKeys struct {
	Prefix            string `json:"key_prefix" is:"main,blank" default:"couchdb-changes"`
	Key               string `json:"key_template" doc:"By default {prefix}/{doc_id}.json."`
	Sanitize          bool   `json:"key_sanitize" doc:"Replace the colons of ids, so that a:b and a_b overwrite each other."`
	Replacement       string `json:"key_replacement" doc:"What replaces the colons, by default _."`
	ContentType       string `json:"content_type"`
	AllowMixedOrigins bool   `json:"allow_mixed_origins" doc:"Let several databases write the same keys. Safe only if no id is in two of them."`
	Batch             struct {
		settings.Block
		Enabled  bool          `json:"enabled" doc:"Put many changes in each object, as lines of JSON."`
		MaxDocs  int           `json:"max_docs" default:"100"`
		MaxBytes int           `json:"max_bytes" default:"1048576"`
		MaxWait  time.Duration `json:"max_seconds" default:"5"`
		Gzip     bool          `json:"gzip"`
	} `json:"batch"`
	backoffKeys
}

// Process holds the keys that belong to no single job.
type Process struct {
	State struct {
		settings.Block
		URL   string        `json:"url" default:"couchflow.db" doc:"A SQLite file, or a postgres:// URL."`
		Lease time.Duration `json:"lease_seconds" default:"15" min:"1" doc:"With PostgreSQL, how long a replica that stops responding keeps its jobs."`
	} `json:"state"`
	Metrics Listener `json:"metrics"`
	AdminUI Listener `json:"admin_ui"`
	API     struct {
		Folder          string `json:"folder" is:"folder" doc:"The only directory whose files jobs made through the API may use. By default there is none."`
		MachineIdentity bool   `json:"machine_identity" doc:"Let jobs made through the API log in to a cloud's own address as this process."`
	} `json:"api"`
	Logging node `json:"logging" schema:"logging"`
}

// A Listener is an address on which the process serves HTTP.
type Listener struct {
	settings.Block
	Enabled bool   `json:"enabled"`
	Host    string `json:"host" default:"127.0.0.1"`
	Port    uint16 `json:"port" doc:"By default 9090 for metrics, and 8080 for admin_ui."`
}

// Console holds the keys of logging.console.
type Console struct {
	Level  string `json:"log_level" enum:"trace,debug,info,warn,warning,error,critical" default:"info"`
	Format string `json:"format" enum:"text,json" default:"text"`
}

// listKeys hold the jobs of a file that has several.
type listKeys struct {
	Pipelines node `json:"pipelines" items:"job" doc:"Jobs, for which the blocks beside this list are defaults."`
	Documents node `json:"jobs" items:"document" doc:"Job documents."`
}
