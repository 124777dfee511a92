package config

import (
	"bytes"
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	"github.com/couchflow/couchflow/source/couch"
)

// couchServers returns the values of gateway.src that need no driver.
func couchServers() []string {
	return []string{string(couch.CouchDB), string(couch.SyncGateway), string(couch.AppServices), string(couch.EdgeServer)}
}

// buildSource builds the job's source. Beside a driver's source it also builds a couch
// source, if the job has attachments and a URL to read them from. It follows buildOutput,
// since the sink decides a default.
func (b *jobBuilder) buildSource() {
	n, drivers := b.keys.Gateway, b.loader.drivers
	src := b.decoder.Keyword(n.Get("src"))
	b.job.Source, b.gateway.Src = src, src
	if d := drivers[src]; isSource(d) {
		b.buildDriverSource(d)
		b.gateway.Src = ""
		b.decoder.Ignore("the source is "+src, b.keys.Feed.Node, n.Get("databases"), n.Get("collections"))
		if b.gateway.URL == "" || !b.attachments.Enabled {
			b.decoder.Ignore("the source is "+src, b.keys.Auth.Node)
			ignoreIn(b.decoder, n)("the source is "+src, "url", "database", "scope", "collection", "origin")
			return
		}
	} else if src != "" && !slices.Contains(couchServers(), src) {
		b.decoder.Errorf(n.Get("src"), "%s", drivers.unavailable(src, append(couchServers(), drivers.names(isSource)...)))
		b.gateway.Src = ""
	}

	cfg, cfgErr := b.gateway.couchConfig(b.decoder, b.keys.Auth)
	b.keys.Feed.apply(b.decoder, &cfg)
	cfg.RetryStatuses = slices.Concat(b.keys.Retry.RetryStatuses, b.attachments.Retry.RetryStatuses)
	cfg.FetchSize = b.processing.FetchSize
	if b.sinkKeepsProgress && !b.keys.Feed.Get("include_design_docs").Given() {
		cfg.IncludeDesignDocs = true
	}
	cfg.IncludeHashSettings = b.sinkKeepsProgress
	b.shareTransport(&cfg)
	fields := serverFields(n, b.keys.Auth).Add(b.keys.Feed.Node, &b.keys.Feed)
	fields["RetryStatuses"] = b.keys.Retry.Get("retry_on_status")
	b.job.keyNames.addCouchSource(&b.keys, fields)
	if b.job.HasManyOrigins && b.job.openSource == nil {
		b.buildMultiSource(cfg, cfgErr, fields)
		return
	}
	if cfg.Feed != couch.FeedNormal {
		b.decoder.Ignore("only the normal feed pauses", b.keys.Feed.Get("poll_interval_seconds"))
	}
	source, err := couch.New(cfg)
	if err == nil && b.sinkKeepsProgress && b.job.openSource == nil {
		cfgErr = errors.Join(cfgErr, source.CheckComplete())
	}
	b.decoder.Report(errors.Join(err, cfgErr), n, fields)
	b.job.couch = source
	if err == nil && b.job.openSource == nil {
		b.job.origin, _ = source.Origin()
	}
}

// buildDriverSource opens a driver's source once, to check it and to learn what it can do.
func (b *jobBuilder) buildDriverSource(d driver.Driver) {
	keys, n := d.Source(), b.keys.Gateway.Get(d.Name)
	b.decoder.Decode(n, keys)
	inspect := func(env driver.Env) (couchflow.Source, error) {
		source, err := keys.Open(env)
		_, b.job.Shared = optional.As[couchflow.SharedSource](source)
		if err != nil {
			return nil, err
		}
		_, b.job.HasManyOrigins = optional.As[couchflow.MultiSource](source)
		if single, ok := optional.As[couchflow.SingleOrigin](source); ok {
			b.job.origin, _ = single.Origin()
		}
		if _, canReread := optional.As[couchflow.Rereader](source); !canReread && b.output.DLQ.OmitBodies {
			b.decoder.Errorf(b.normal.output.keys.Get("dlq").Get("omit_bodies"),
				"the source %s cannot read a document again, so its dead letters need their bodies", d.Name)
		}
		return source, nil
	}
	env := b.trialEnv(n)
	fields := settings.FieldKeys{}.Add(n, keys)
	b.decoder.Report(tryOpen(inspect, env), n, fields)
	b.job.keyNames.addDriver("Source.", fields)
	b.job.openSource = func(resources *driver.Resources) (couchflow.Source, error) {
		return keys.Open(withResources(runEnv(env), resources))
	}
}

// serverFields returns the keys behind the fields that [gatewayKeys.couchConfig] sets.
func serverFields(gateway node, auth blocks.Auth) settings.FieldKeys {
	return settings.FieldKeys{}.Add(gateway, &gatewayKeys{}).Add(auth.Node, &auth)
}

// couchConfig returns a Config with only the fields that are needed to reach a keyspace.
func (keys gatewayKeys) couchConfig(decoder *settings.Reader, auth blocks.Auth) (couch.Config, error) {
	tlsConfig, tlsErr := keys.TLSConfig()
	login, loginErr := auth.Resolve(ignoreIn(decoder, auth.Node))
	return couch.Config{
		URL: keys.URL, Server: couch.Server(strings.ToLower(keys.Src)), Origin: keys.Origin, TLS: tlsConfig,
		Database: keys.Database, Scope: keys.Scope, Collection: keys.Collection,
		Username: login.Username, Password: login.Password, Token: login.Token, Credentials: login.Credentials,
		SessionCookie: login.SessionCookie, Session: login.Method == "session" && (login.Username != "" || login.SessionCookie == ""),
	}, errors.Join(tlsErr, loginErr)
}

// apply copies the keys of changes_feed to cfg.
func (keys feedKeys) apply(decoder *settings.Reader, cfg *couch.Config) {
	cfg.Feed = couch.FeedMode(keys.Mode)
	cfg.PageSize, cfg.PollInterval = keys.PageSize, keys.PollInterval
	cfg.Since, cfg.LiveOnly = keys.Since, keys.LiveOnly
	cfg.TombstoneLifetime = keys.TombstoneLifetime
	cfg.IDsOnly = !keys.IncludeDocs
	cfg.AllLeaves = keys.Style == "all_docs"
	cfg.ActiveOnly = keys.ActiveOnly
	cfg.Revocations = keys.Revocations
	cfg.NoRevocations = keys.Get("revocations").Given() && !keys.Revocations
	cfg.IncludeDesignDocs, cfg.IncludePasswordHashes = keys.IncludeDesignDocs, keys.IncludePasswordHashes
	cfg.DocIDs, cfg.Filter, cfg.FilterParams = keys.DocIDs, keys.Filter, keys.FilterParams
	cfg.Channels = blocks.SplitList(keys.Channels)
	if keys.Filter == "sync_gateway/bychannel" && len(cfg.Channels) > 0 { // Channels imply that filter.
		cfg.Filter = ""
	}
	if len(keys.Selector.Children) > 0 || keys.Selector.Given() {
		cfg.Selector = bytes.TrimSpace(decoder.JSON(keys.Selector))
	}
	if strings.EqualFold(keys.Since, "now") {
		cfg.Since = "now"
	}
	for _, wait := range []time.Duration{keys.Heartbeat, keys.Timeout, keys.Silence / 3} {
		if wait > 0 {
			cfg.Heartbeat = min(cmp.Or(cfg.Heartbeat, wait), wait)
		}
	}
	if keys.ActiveOnly && cfg.Server == couch.CouchDB {
		cfg.ActiveOnly = false
		decoder.Ignore("CouchDB always sends its deletes", keys.Get("active_only"))
	}
}
