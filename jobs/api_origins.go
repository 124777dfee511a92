package jobs

import (
	"cmp"
	"encoding/base64"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
)

const (
	originsPageSize    = 100
	maxOriginsPageSize = 1000
	// maxOriginReads bounds the work for one page, however many failing origins it must pass over.
	maxOriginReads = 10
)

// chosenOrigin returns the query's origin, or "" if it has none. One that is empty by mistake must not stand for all.
func (req *request) chosenOrigin() (string, error) {
	query, err := url.ParseQuery(req.URL.RawQuery)
	if err != nil { // The parameter that cannot be read may be the origin.
		return "", invalid("the query cannot be read: %w", err)
	}
	values, isGiven := query["origin"]
	if !isGiven {
		return "", nil
	}
	if len(values) > 1 || values[0] == "" {
		return "", invalid("origin must be given once, and cannot be empty")
	}
	return values[0], nil
}

// refuseQuery keeps an origin that is given in the query, where the body should have it, from standing for all.
func (req *request) refuseQuery(job target) error {
	if job.def.hasManyOrigins && req.URL.RawQuery != "" {
		return invalid("this request takes no query; name an origin in the body")
	}
	return nil
}

// originToReset is like chosenOrigin. It also keeps an origin under a mistyped name, or in the body, from standing for all.
func (req *request) originToReset(job target) (string, error) {
	origin, err := req.chosenOrigin()
	if err != nil || origin != "" || !job.def.hasManyOrigins {
		return origin, err
	}
	body, err := req.readOptionalObject()
	if err == nil && (len(body.Children) > 0 || req.URL.RawQuery != "") {
		err = invalid("a reset takes only ?origin=; send no query and no body to reset every origin")
	}
	return "", err
}

// An originCursor is a place in the list of a job's origins, which has the failing ones and then
// the rest. The rest go by name alone, since their states change too often to page by.
type originCursor struct {
	isPastFailing bool
	after         string
}

func (c originCursor) String() string {
	return base64.RawURLEncoding.EncodeToString([]byte(strconv.FormatBool(c.isPastFailing) + ":" + c.after))
}

func parseOriginCursor(text string) (cursor originCursor, ok bool) {
	data, _ := base64.RawURLEncoding.DecodeString(text) // What is not Base64 fails the comparison below.
	section, after, _ := strings.Cut(string(data), ":")
	cursor = originCursor{isPastFailing: section == "true", after: after}
	return cursor, text == "" || cursor.String() == text
}

// An originPager reads one page of the list of a job's origins.
type originPager struct {
	list func(couchflow.OriginQuery) ([]couchflow.OriginCheckpoint, error)
	// filter has the origin and the state that were asked for, if any.
	filter couchflow.OriginQuery
	limit  int
}

// read returns the page at a cursor, and the cursor of the next page, which is nil after the last.
func (p originPager) read(at originCursor) (page []couchflow.OriginCheckpoint, next *originCursor, err error) {
	hasSections := p.filter.Origin == "" && p.filter.State == ""
	for range maxOriginReads {
		query := p.filter
		query.After = at.after
		query.Limit = p.limit + 1
		if hasSections && !at.isPastFailing {
			query.State = couchflow.OriginFailing
		}
		found, err := p.list(query)
		if err != nil {
			return nil, nil, err
		}
		for _, origin := range found {
			isListedEarlier := hasSections && at.isPastFailing && origin.State == couchflow.OriginFailing
			if !isListedEarlier {
				if len(page) == p.limit {
					return page, &at, nil
				}
				page = append(page, origin)
			}
			at.after = origin.Origin
		}
		switch {
		case len(found) == query.Limit:
		case hasSections && !at.isPastFailing:
			at = originCursor{isPastFailing: true}
		default:
			return page, nil, nil
		}
	}
	return page, &at, nil
}

func listOrigins(req *request, job target) (any, error) {
	params := req.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(params.Get("limit"), strconv.Itoa(originsPageSize)))
	if err != nil || limit < 1 || limit > maxOriginsPageSize {
		return nil, invalid("limit must be from 1 to %d", maxOriginsPageSize)
	}
	cursor, isCursor := parseOriginCursor(params.Get("after"))
	if !isCursor {
		return nil, invalid("after must be the next of an earlier page")
	}
	state := couchflow.OriginState(params.Get("state"))
	states := []couchflow.OriginState{"", couchflow.OriginFailing, couchflow.OriginDeleted, couchflow.OriginBehind, couchflow.OriginCurrent}
	if !slices.Contains(states, state) {
		return nil, invalid("state must be failing, deleted, behind or current")
	}

	list := func(query couchflow.OriginQuery) ([]couchflow.OriginCheckpoint, error) {
		return req.manager.builder.listOrigins(req.Context(), job.def, query)
	}
	pager := originPager{list: list, filter: couchflow.OriginQuery{Origin: params.Get("origin"), State: state}, limit: limit}
	page, next, err := pager.read(cursor)
	if err != nil {
		return nil, err
	}
	views := []object{}
	for _, origin := range page {
		views = append(views, viewOrigin(origin))
	}
	reply := object{"origins": views, "next": nil}
	if next != nil {
		reply["next"] = next.String()
	}
	return reply, nil
}

func viewOrigin(c couchflow.OriginCheckpoint) object {
	view := object{
		"origin": c.Origin, "state": c.State, "backlog": c.Backlog, "position": c.Position, "saved_at": viewTime(c.SavedAt),
		"problem": nil, "problem_since": viewTime(c.ProblemSince),
	}
	if c.Problem != "" {
		view["problem"] = c.Problem
	}
	return view
}
