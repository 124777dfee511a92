package attach

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
)

// ByOrigin lets a source of many databases, such as a *couch.MultiSource, be a [Config]'s Source,
// WriteBack.Admin or Fetch.Upstream. The handler then reads and writes each document in the database
// that it came from. If one of those fields comes from ByOrigin, all that are set must.
//
// The methods of the result call the source of [couchflow.Env.Origin].
func ByOrigin(source couchflow.MultiSource) Admin { return byOrigin{source} }

type byOrigin struct{ many couchflow.MultiSource }

func isByOrigin(source Source) bool {
	_, ok := source.(byOrigin)
	return ok
}

// sourceFor returns the source of one origin, which is source itself unless that comes from [ByOrigin].
func sourceFor[S Source](source S, origin string) (S, error) {
	b, ok := Source(source).(byOrigin)
	if !ok {
		return source, nil
	}
	one, err := b.many.SourceOf(origin)
	if err != nil {
		return source, couchflow.Fatal(fmt.Errorf("attach: %w", err))
	}
	found, ok := optional.As[S](one)
	if !ok {
		return source, couchflow.Fatal(fmt.Errorf("attach: the source of %q, a %T, lacks methods that attachments need", origin, one))
	}
	return found, nil
}

// prototypeOf returns a source with the optional interfaces that source has for each origin.
// It returns nil if those sources have no attachments.
func prototypeOf(source Source) Source {
	b, ok := source.(byOrigin)
	if !ok {
		return source
	}
	if b.many == nil {
		return nil
	}
	prototype, _ := optional.As[Source](b.many.Prototype())
	return prototype
}

func (b byOrigin) Features(ctx context.Context) (attachsource.Features, error) {
	source, err := sourceFor[Source](b, couchflow.EnvFrom(ctx).Origin)
	if err != nil {
		return attachsource.Features{}, err
	}
	return source.Features(ctx)
}

func (b byOrigin) ReadAttachments(ctx context.Context, q attachsource.Query, found func(attachsource.Content) error) error {
	source, err := sourceFor[Source](b, couchflow.EnvFrom(ctx).Origin)
	if err != nil {
		return err
	}
	return source.ReadAttachments(ctx, q, found)
}

func (b byOrigin) ReadDocument(ctx context.Context, id string) (attachsource.Revision, error) {
	source, err := sourceFor[Source](b, couchflow.EnvFrom(ctx).Origin)
	if err != nil {
		return attachsource.Revision{}, err
	}
	return source.ReadDocument(ctx, id)
}

func (b byOrigin) CheckPurge(ctx context.Context) error {
	admin, err := sourceFor[Admin](b, couchflow.EnvFrom(ctx).Origin)
	if err != nil {
		return err
	}
	return admin.CheckPurge(ctx)
}

func (b byOrigin) Purge(ctx context.Context, current attachsource.Revision) error {
	admin, err := sourceFor[Admin](b, couchflow.EnvFrom(ctx).Origin)
	if err != nil {
		return err
	}
	return admin.Purge(ctx, current)
}

// servers are where one origin's documents are read and written. They stand for the
// Config's Source, Fetch.Upstream and WriteBack.Admin, and are nil where those are.
type servers struct {
	source, upstream Source
	admin            Admin
}

// serversFor does no I/O.
func (c *Config) serversFor(origin string) (s servers, err error) {
	if s.source, err = sourceFor(c.Source, origin); err != nil {
		return s, err
	}
	if s.upstream, err = sourceFor(c.Fetch.Upstream, origin); err != nil {
		return s, err
	}
	s.admin, err = sourceFor(c.WriteBack.Admin, origin)
	return s, err
}

// checkByOrigin refuses servers of which only some come from [ByOrigin], or whose sources cannot do their part.
func (c *Config) checkByOrigin(v *driverutil.Validator) {
	const noAttachments = "the sources of its origins have no attachments"
	const mixed = "it must come from ByOrigin if %s does, and only then"
	v.Refuse(c.Source != nil && prototypeOf(c.Source) == nil, "Source", noAttachments)
	if upstream := c.Fetch.Upstream; upstream != nil {
		v.Refuse(isByOrigin(upstream) != isByOrigin(c.Source), "Fetch.Upstream", mixed, errs.Field("Source"))
		v.Refuse(prototypeOf(upstream) == nil, "Fetch.Upstream", noAttachments)
	}
	if admin := c.WriteBack.Admin; admin != nil {
		_, canPurge := optional.As[Admin](prototypeOf(admin))
		v.Refuse(isByOrigin(admin) != isByOrigin(c.Source), "WriteBack.Admin", mixed, errs.Field("Source"))
		v.Refuse(!canPurge, "WriteBack.Admin", "the sources of its origins cannot purge")
	}
}

// CheckManyOrigins implements [couchflow.OriginChecker]. The Source must come from [ByOrigin], and
// the Key must have {origin} unless AllowMixedOrigins is set.
func (h *Handler) CheckManyOrigins(ctx context.Context) error {
	if !isByOrigin(h.cfg.Source) {
		return couchflow.Fatal(fmt.Errorf("attach: %s is one database, but the job reads many; give it attach.ByOrigin of the job's source",
			errs.SettingName(ctx, "Source")))
	}
	if err := h.store.prefix.CheckManyOrigins(errs.WithinField(ctx, "Store")); err != nil {
		return fmt.Errorf("attach: %w", err)
	}
	return nil
}
