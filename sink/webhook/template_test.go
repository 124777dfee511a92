package webhook

import (
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

// FuzzTemplate requires that no id can change where a request goes, whatever
// stands around it in the template.
func FuzzTemplate(f *testing.F) {
	f.Add("a/{rev}/", "../x?y#z@w%41")
	f.Add("", "..")
	f.Fuzz(func(t *testing.T, middle, id string) {
		tmpl, err := parseTemplate("http://host/" + middle + "/{doc_id}?id={doc_id}")
		if err != nil || strings.Contains(middle, "?") {
			return
		}
		address, err := tmpl.expand("job", couchflow.Change{ID: id})
		if err != nil {
			require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(err))
			return
		}
		u, err := url.Parse(address)
		require.NoError(t, err)
		segments := strings.Split(u.EscapedPath(), "/")
		last, err := url.PathUnescape(segments[len(segments)-1])
		require.NoError(t, err)
		require.Equal(t, []string{"host", id, id}, []string{u.Host, last, u.Query().Get("id")})
		require.NotContains(t, []string{".", ".."}, last)
	})
}
