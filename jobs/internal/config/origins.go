package config

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/source/couch"
)

// maxParts is the limit of [couchflow.WithPart].
const maxParts = 256

// selectsMany reports whether the keys name any database or collection.
func (keys originKeys) selectsMany() bool {
	return len(keys.Databases) > 0 || len(keys.Collections) > 0
}

// withoutOverruledDefaults returns a pipeline's gateway without the defaults that its own choice
// of one keyspace, or of many, replaces.
func withoutOverruledDefaults(gateway node) node {
	isOwn := func(key string) bool { return gateway.Get(key).Given() && !gateway.Get(key).IsDefault }
	var overruled []string
	for own, replaced := range map[string][]string{
		"databases": {"database", "origin"}, "collections": {"scope", "collection", "origin"},
		"database": {"databases"}, "collection": {"collections"},
	} {
		if isOwn(own) {
			overruled = append(overruled, replaced...)
		}
	}
	without := func(n node, keys ...string) node {
		return n.Where(func(member node) bool { return !member.IsDefault || !slices.Contains(keys, member.Name) })
	}
	gateway = without(gateway, overruled...)
	if !gateway.Only("databases", "collections").Given() {
		return without(gateway, "parts", "on_database_deleted")
	}
	return gateway
}

// buildMultiSource builds the source of a job that reads many databases or collections.
func (b *jobBuilder) buildMultiSource(cfg couch.Config, cfgErr error, fields settings.FieldKeys) {
	n := b.keys.Gateway
	fields.Add(n, &originKeys{})
	if path := pathOf(cfg.URL); len(b.origins.Databases) > 0 && path != "" && !strings.HasSuffix(path, "/") {
		b.decoder.Errorf(n.Get("url"), "with databases it must be the server's address, without a database; "+
			"if its path leads to the server through a proxy, end it with a slash")
	}
	if b.sinkKeepsProgress {
		b.decoder.Errorf(b.manyKey(), "the layout couch2pg keeps the position of one database; make a job for each")
	}
	b.decoder.Ignore("a job with many databases keeps no request open for any of them", b.keys.Feed.Get("feed_type"))
	source, err := b.origins.newSource(cfg)
	b.decoder.Report(errors.Join(err, cfgErr), n, fields)
	b.job.multi = source
	b.job.databases = b.origins.Databases
}

func (keys originKeys) newSource(cfg couch.Config) (*couch.MultiSource, error) {
	return couch.NewMulti(couch.MultiConfig{Config: cfg, Databases: keys.Databases, Collections: keys.Collections})
}

// pathOf returns "" for an invalid URL, which the source reports.
func pathOf(address string) string {
	parsed, err := url.Parse(address)
	if err != nil || parsed.Host == "" {
		return ""
	}
	return parsed.Path
}

// manyKey returns the key that makes the job read many origins.
func (b *jobBuilder) manyKey() node {
	if len(b.origins.Databases) > 0 {
		return b.keys.Gateway.Get("databases")
	}
	return b.keys.Gateway.Get("collections")
}

// buildOrigins applies the keys that only a job with many origins has. It follows buildStores.
func (b *jobBuilder) buildOrigins() {
	j, parts, onDeleted := b.job, b.keys.Gateway.Get("parts"), b.keys.Gateway.Get("on_database_deleted")
	j.Parts = 1
	if !j.HasManyOrigins {
		b.decoder.Ignore("the job has neither databases nor collections", parts, onDeleted)
		return
	}
	switch count := b.origins.Parts; {
	case count > maxParts:
		b.decoder.Errorf(parts, "it must be at most %d", maxParts)
	case count <= 1:
	case j.DryRun:
		b.decoder.Ignore("a dry run is not split", parts)
	case !j.checkpoint.Enabled || j.KeepsStateInFiles():
		b.decoder.Errorf(parts, "the parts share their checkpoints and dead letters, so both must be kept in the state")
	default:
		j.Parts = count
	}
	if b.origins.OnDeleted != "remove" {
		return
	}
	if b.ignoresDeletes() || b.processing.IgnoreRemove {
		b.decoder.Errorf(onDeleted, "remove contradicts ignore_delete, ignore_remove, and an on_delete of ignore")
	}
	j.addOptions(couchflow.WithRemoveDeletedOrigins())
}

// checkSinkForOrigins reports a sink that cannot serve a job with many origins.
func (b *jobBuilder) checkSinkForOrigins(sink couchflow.Sink) {
	if !b.job.HasManyOrigins || b.sinkKeepsProgress { // The latter has an error of its own.
		return
	}
	if checker, ok := optional.As[couchflow.OriginChecker](sink); ok {
		b.checkKeepsOriginsApart(checker, b.normal.output.keys)
	}
	if _, canList := optional.As[couchflow.Verifier](sink); !canList && b.origins.OnDeleted == "remove" {
		b.decoder.Errorf(b.keys.Gateway.Get("on_database_deleted"),
			"the output %s cannot list a database's documents, and so cannot remove them", b.job.Output)
	}
}

// checkKeepsOriginsApart reports, at its block, a component that would mix the documents of the job's origins.
func (b *jobBuilder) checkKeepsOriginsApart(checker couchflow.OriginChecker, block node) {
	if err := checker.CheckManyOrigins(b.job.WithKeys(context.Background())); err != nil {
		b.decoder.Errorf(block, "%v", err)
	}
}

// attachmentSource returns where the job reads attachments. If the source has an error, that is a nil *couch.Source,
// so that the handler goes on to find its own errors.
func (j *Job) attachmentSource() attach.Admin {
	if j.multi != nil {
		return attach.ByOrigin(j.multi)
	}
	return j.couch
}

// keyspaceName returns the job's one keyspace, or the one database of its collections, or "" for many databases.
func (j *Job) keyspaceName() string {
	if j.multi == nil {
		return j.couch.Keyspace().String()
	}
	return j.multi.Prototype().(*couch.Source).Keyspace().Database
}

// otherServer returns a connection to the job's keyspaces on another server, or with another login.
func (b *jobBuilder) otherServer(cfg couch.Config) (attach.Admin, error) {
	if b.job.multi == nil {
		return couch.New(cfg)
	}
	source, err := b.origins.newSource(cfg)
	if err != nil {
		return nil, err
	}
	return attach.ByOrigin(source), nil
}

// mayShareOrigin is false only if two jobs certainly read no origin of the same name.
func (j *Job) mayShareOrigin(other *Job) bool {
	switch {
	case j.origin != "" && other.origin != "":
		return j.origin == other.origin
	case j.origin != "":
		return other.mayShareOrigin(j)
	case j.multi == nil:
		return true
	case other.origin != "":
		_, err := j.multi.SourceOf(other.origin)
		return err == nil
	case len(j.databases) == 0 || len(other.databases) == 0:
		return true
	}
	return slices.ContainsFunc(j.databases, func(a string) bool {
		return slices.ContainsFunc(other.databases, func(b string) bool { return mayOverlap(a, b) })
	})
}

// mayOverlap is false if two names or globs differ before their first wildcard.
func mayOverlap(a, b string) bool {
	const wildcards = "*?["
	shorter := min(len(a), len(b))
	for i := range shorter {
		if strings.ContainsAny(a[i:i+1]+b[i:i+1], wildcards) {
			return true
		}
		if a[i] != b[i] {
			return false
		}
	}
	rest := a[shorter:] + b[shorter:]
	return rest == "" || rest[0] == '*'
}
