package main

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParseIDList(t *testing.T) {
	for _, tt := range []struct {
		name, text string
		want       []string
		wantErr    string
	}{
		{name: "the last line needs no line break", text: "a\nb c", want: []string{"a", "b c"}},
		{name: "a byte order mark, CRLF and blank lines are no part of an id", text: "\ufeffa\r\n \t\r\n\r\né\r\n", want: []string{"a", "é"}},
		{name: "a carriage return alone ends a line", text: "a\rb\r", want: []string{"a", "b"}},
		{name: "joined files have a mark each", text: "\ufeffa\n\ufeffb\n", want: []string{"a", "b"}},
		{name: "UTF-16 is read by its mark", text: "\xff\xfea\x00\r\x00\n\x00\xe9\x00", want: []string{"a", "é"}},
		{name: "UTF-16 without a mark is refused", text: "a\x00b\x00", wantErr: "line 1 is not UTF-8"},
		{name: "Latin-1 is refused", text: "a\n\xe9\n", wantErr: "line 2 is not UTF-8"},
		{name: "a trailing space is refused", text: "a\n\nb \n", wantErr: "line 3 has spaces or quotes"},
		{name: "quotes are refused", text: `"a"`, wantErr: "line 1 has spaces or quotes"},
		{name: "an empty list is refused", text: "\ufeff\r\n", wantErr: "no document ids"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			ids, err := parseIDList([]byte(tt.text))
			if tt.wantErr != "" {
				require.ErrorContains(t, err, tt.wantErr)
				return
			}
			require.NoError(t, err)
			require.Equal(t, tt.want, ids)
		})
	}
}

func TestBatchesOfLongIDsFitInARequest(t *testing.T) {
	ids := slices.Repeat([]string{strings.Repeat("<", 500)}, 1000) // JSON takes six bytes for each.
	var joined []string
	for batch := range inBatches(ids) {
		body, err := json.Marshal(batch)
		require.NoError(t, err)
		require.Less(t, len(body), 1<<20)
		joined = append(joined, batch...)
	}
	require.Equal(t, ids, joined)
}
