package settings_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
)

func utf16(t *testing.T, order unicode.Endianness, bom unicode.BOMPolicy, text string) string {
	encoded, err := unicode.UTF16(order, bom).NewEncoder().String(text)
	require.NoError(t, err)
	return encoded
}

func TestParseKeepsLinesInEveryEncoding(t *testing.T) {
	const text = "// Café\n{\"a\": [1,\n\"é\",],\n} // End"
	for _, saved := range []string{
		text, "\ufeff" + text, strings.ReplaceAll(text, "\n", "\r\n"), strings.ReplaceAll(text, "\n", "\r"),
		utf16(t, unicode.LittleEndian, unicode.UseBOM, text), utf16(t, unicode.BigEndian, unicode.UseBOM, text),
	} {
		root, err := settings.Parse("f", []byte(saved))
		require.NoError(t, err)
		require.Equal(t, `{"a":[1,"é"]}`, string(root.JSON()))
		require.Equal(t, &settings.Node{Path: "a[1]", Line: 3, Kind: '"', Text: "é"}, root.Get("a").Children[1])
	}
}

func TestParseErrorsGiveTheLineAndTheCause(t *testing.T) {
	const notUTF8 = "the text is not UTF-8, or UTF-16 with a byte order mark; save the file as UTF-8"
	for _, tt := range []struct {
		name, text, want string
		line             int
	}{
		{"Latin-1", "{\n\"caf\xe9\": 1}", "f:2: " + notUTF8, 2},
		{"Latin-1 after a UTF-8 mark", "\ufeff{\n\"caf\xe9\": 1}", "f:2: " + notUTF8, 2},
		{"UTF-16LE without a mark", utf16(t, unicode.LittleEndian, unicode.IgnoreBOM, "{}"), "f:1: " + notUTF8, 1},
		{"UTF-16BE without a mark", utf16(t, unicode.BigEndian, unicode.IgnoreBOM, "{}"), "f:1: " + notUTF8, 1},
		{"UTF-32", "\xff\xfe\x00\x00{\x00\x00\x00}\x00\x00\x00", "f:1: " + notUTF8, 1},
		{"a password without quotes", "{\n\"a\": hunter2}", "f:2:6: not valid JSON: a value is malformed, or text lacks its double quotes", 2},
	} {
		_, err := settings.Parse("f", []byte(tt.text))
		require.EqualError(t, err, tt.want, tt.name)
		var invalid *couchflow.FieldError
		require.ErrorAs(t, err, &invalid)
		require.Equal(t, tt.line, invalid.Line, tt.name)
	}
}

func TestParseLimitsTheDepth(t *testing.T) {
	deep := strings.Repeat("[", 200) + strings.Repeat("]", 200)
	overflowsTheStack := strings.Repeat("[", 1<<20)
	for _, text := range []string{deep, `/* " */` + deep, `/* " */` + overflowsTheStack, "// \"\n" + deep, `["/*\"",` + deep + `]`} {
		_, err := settings.Parse("", []byte(text))
		require.EqualError(t, err, "body: the JSON is nested deeper than 100 levels")
	}
}

func TestBracketsInStringsAndCommentsAreNotNesting(t *testing.T) {
	brackets := strings.Repeat("[", 200)
	_, err := settings.Parse("", []byte(`/* `+brackets+` */ "`+brackets+`" // `+brackets))
	require.NoError(t, err)
}
