package sqlsink

import (
	"encoding/json"
	"errors"
	"regexp"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// nulEscape matches what couch2pg removes from the JSON text of a body: the escape of U+0000 with
// all the backslashes before it. It therefore also matches a backslash followed by the text u0000.
var nulEscape = regexp.MustCompile(`\\+u0000`)

// mapCouch2pgRow makes the row that couch2pg would store for the change.
func (r *pendingRows) mapCouch2pgRow(t *target) error {
	var body string
	switch r.Op {
	case couchflow.Remove: // A Remove only marks a row that is there.
		return nil
	case couchflow.Delete:
		body = `{"_id":` + rawjson.Quote(r.ID) + `,"_rev":` + rawjson.Quote(r.Rev) + `,"_deleted":true}`
	default:
		var err error
		if body, err = couch2pgBody(r.Change); err != nil {
			return err
		}
	}
	if strings.Contains(body, `\u0000`) {
		body = nulEscape.ReplaceAllString(body, "")
	}
	values := make([]string, len(t.columns))
	values[couch2pgDeleted] = strconv.FormatBool(r.Op == couchflow.Delete)
	values[couch2pgDoc] = body
	r.mapped = append(r.mapped, rowmap.Row{Table: t.Table, Values: values})
	return nil
}

// couch2pgBody returns a live document's body with its revision, without an account's password
// hash, and with its numbers as JavaScript writes them.
func couch2pgBody(c *couchflow.Change) (string, error) {
	body := strings.TrimSpace(rawjson.TextOf(c.Doc))
	if !strings.HasPrefix(body, "{") {
		return "", errors.New("the body is not a JSON object")
	}
	mayBeAccount := strings.HasPrefix(c.ID, "org.couchdb.user:")
	lacksRevision := gjson.Get(body, "_rev").Str != c.Rev // A transformer may have dropped it.
	if !mayBeAccount && !lacksRevision {
		return withoutTrailingZeros(body), nil // The server validates the body.
	}
	if !json.Valid(c.Doc) {
		return "", errors.New("the body is not valid JSON")
	}
	members := rawjson.Open(body)
	if lacksRevision {
		members.Put("_rev", rawjson.Quote(c.Rev))
	}
	if i := members.Find("type"); mayBeAccount && i >= 0 && gjson.Parse(members.Children[i].Value).Str == "user" {
		for _, name := range []string{"password_scheme", "derived_key", "salt"} {
			members.Put(name, "")
		}
	}
	return withoutTrailingZeros(members.String()), nil
}

// withoutTrailingZeros turns 1.0 into 1, and 1.10 into 1.1, throughout a JSON text.
//
// That is all that jsonb shows of a number's way through JavaScript, since CouchDB has already
// given each fraction its shortest digits. JavaScript also rounds an integer beyond 2^53. That
// changes the value, so the sink does not follow it.
func withoutTrailingZeros(text string) string {
	var out strings.Builder
	copied := 0
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '"':
			i = endOfString(text, i)
		case '.':
			end := i + 1
			for end < len(text) && '0' <= text[end] && text[end] <= '9' {
				end++
			}
			if text[end-1] == '0' {
				out.WriteString(text[copied:i])
				out.WriteString(strings.TrimSuffix(strings.TrimRight(text[i:end], "0"), "."))
				copied = end
			}
		}
	}
	if copied == 0 {
		return text
	}
	out.WriteString(text[copied:])
	return out.String()
}

// endOfString returns the index of the quote that closes the string which opens at start.
func endOfString(text string, start int) int {
	i := start + 1
	for i < len(text) && text[i] != '"' {
		if text[i] == '\\' {
			i++
		}
		i++
	}
	return i
}
