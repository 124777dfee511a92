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

func servers() []string {
	return []string{string(couch.CouchDB), string(couch.SyncGateway), string(couch.AppServices), string(couch.EdgeServer)}
}

func (d *draft) readGateway(n node, more ...any) {
	d.gatewayNode = n
	d.Object(n, func(other node) bool {
		isDriver := isSource(d.drivers[other.Name])
		if isDriver && other.Name != d.Word(n.Get("src", "source_type")) {
			d.Unused(notInUse, other)
		}
		return isDriver
	}, append(more, &d.gateway)...)
	d.gateway.Src = strings.ToLower(d.gateway.Src)
}

// buildSource also makes a couch source beside one of the program's, if there are
// attachments and an address to read them from.
func (d *draft) buildSource(hasAttachments bool) {
	src, known := d.gateway.Src, append(servers(), d.names(isSource)...)
	d.job.Source = src
	if own := d.drivers[src]; isSource(own) {
		keys, n := own.Source(), d.gatewayNode.Get(src)
		d.Object(n, nil, keys)
		env := d.env(n)
		d.Blame(try(func(env driver.Env) (couchflow.Source, error) {
			source, err := keys.Open(env)
			_, d.job.Shared = optional.As[couchflow.SharedSource](source)
			_, canReread := optional.As[couchflow.Rereader](source)
			if err == nil && !canReread && d.output.DLQ.OmitBodies {
				d.Mistake(d.outputNode.Get("dlq").Get("omit_bodies"), "the source %s cannot read a document again, so its dead letters need their bodies", src)
			}
			return source, err
		}, env), n, settings.Names{}.Add(n, keys))
		d.nameKafkaKeys("Source.", settings.Names{}.Add(n, keys))
		d.job.openSource = func() (couchflow.Source, error) { return keys.Open(forReal(env)) }
		d.Unused("the source is "+src, d.feed.Node)
		if d.gateway.Src = ""; d.gateway.URL+d.gateway.Host == "" || !hasAttachments {
			d.Unused("the source is "+src, d.authNode, d.gatewayNode.Get("url", "host"), d.gatewayNode.Get("database"), d.gatewayNode.Get("scope"), d.gatewayNode.Get("collection"), d.gatewayNode.Get("origin"))
			return
		}
	} else if src != "" && !slices.Contains(known, src) {
		d.Mistake(d.gatewayNode.Get("src", "source_type"), "it is %.40q, and this program has %s", src, strings.Join(known, ", "))
		d.gateway.Src = ""
	}
	cfg, err := d.serverConfig(d.gatewayNode, d.gateway, d.authNode, d.auth)
	d.addFeed(&cfg)
	cfg.RetryStatuses, cfg.FetchSize = append(slices.Clone(d.system.Retry.RetryStatuses), d.moreStatuses...), d.processing.FetchSize
	source, sourceErr := couch.New(cfg)
	names := serverNames(d.gatewayNode, d.authNode).Add(d.feed.Node, &d.feed)
	names["RetryStatuses"] = d.system.Retry.Get("retry_on_status")
	d.Blame(errors.Join(sourceErr, err), d.gatewayNode, names)
	d.nameSourceKeys(names)
	d.job.couch, d.sourceConfig = source, cfg
}

func serverNames(gateway, auth node) settings.Names {
	names := settings.Names{}.Add(gateway, &gatewayKeys{}).Add(auth, &blocks.Auth{})
	if !gateway.Get("url").Given() {
		names["URL"] = gateway.Get("url", "host")
	}
	return names
}

// serverConfig has only what reaches a keyspace.
func (d *draft) serverConfig(n node, gateway gatewayKeys, authNode node, given blocks.Auth) (couch.Config, error) {
	trust, trustErr := gateway.Config()
	auth, authErr := given.Resolve(d.ignorer(authNode))
	if gateway.URL != "" && !strings.Contains(gateway.URL, gateway.Host) {
		d.Unused("url comes first", n.Get("host"))
	}
	return couch.Config{
		URL: cmp.Or(gateway.URL, gateway.Host), Server: couch.Server(strings.ToLower(gateway.Src)), Origin: gateway.Origin, TLS: trust,
		Database: gateway.Database, Scope: gateway.Scope, Collection: gateway.Collection,
		Username: auth.Username, Password: auth.Password, SessionCookie: auth.SessionCookie, Token: auth.Token, Credentials: auth.Credentials,
		Session: auth.Method == "session" && (auth.Username != "" || auth.SessionCookie == ""),
	}, errors.Join(trustErr, authErr)
}

func (d *draft) addFeed(cfg *couch.Config) {
	f := d.feed
	cfg.Feed, cfg.Since, cfg.IDsOnly, cfg.AllLeaves, cfg.PageSize = couch.FeedMode(f.Mode), f.Since, !f.IncludeDocs, f.Style == "all_docs", f.PageSize
	cfg.ActiveOnly, cfg.Revocations, cfg.IncludeDesignDocs, cfg.PollInterval = f.ActiveOnly, f.Revocations, f.IncludeDesignDocs, f.PollInterval
	cfg.NoRevocations = f.Get("revocations").Given() && !f.Revocations
	cfg.LiveOnly, cfg.IncludePasswordHashes = f.LiveOnly, f.IncludePasswordHashes
	cfg.DocIDs, cfg.Filter, cfg.FilterParams = f.DocIDs, f.Filter, f.FilterParams
	for _, channels := range f.Channels {
		cfg.Channels = append(cfg.Channels, strings.FieldsFunc(channels, func(r rune) bool { return r == ',' || r == ' ' })...)
	}
	if f.Filter == "sync_gateway/bychannel" && len(cfg.Channels) > 0 { // They imply it.
		cfg.Filter = ""
	}
	if len(f.Selector.Children) > 0 || f.Selector.Given() {
		cfg.Selector = bytes.TrimSpace(d.JSON(f.Selector))
	}
	if strings.EqualFold(f.Since, "now") {
		cfg.Since = "now"
	}
	for _, wait := range []time.Duration{f.Heartbeat, f.Timeout, f.Silence / 3} {
		if wait > 0 {
			cfg.Heartbeat = min(cmp.Or(cfg.Heartbeat, wait), wait)
		}
	}
	if cfg.Feed != couch.FeedNormal {
		d.Unused("only the normal feed pauses", f.Get("poll_interval_seconds"))
	}
	if f.ActiveOnly && cfg.Server == couch.CouchDB {
		cfg.ActiveOnly = false
		d.Unused("CouchDB always sends its deletes", f.Get("active_only"))
	}
}
