package settings

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/errs"
)

// maxDepth is checked before parsing, because the parser recurses without a limit.
const maxDepth = 100

// stringOrComment matches the text in which brackets do not count, even if it is not closed.
var stringOrComment = regexp.MustCompile(`(?s)"(?:[^"\\]|\\.)*"?|//[^\n]*|/\*.*?(?:\*/|$)`)

// Parse parses the content of the named file or, if name is empty, the body of a request.
// The JSON may have comments, trailing commas and any line endings. It must be UTF-8,
// or UTF-16 with a byte order mark. An error at a known line wraps a [couchflow.FieldError].
func Parse(name string, data []byte) (*Node, error) {
	name = cmp.Or(name, "body")
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	// The parser knows only \n, and needs one after a final comment.
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(data)) + "\n"
	if strings.TrimSpace(text) == "" {
		return nil, fmt.Errorf("%s: the file is empty", name)
	}
	for i, line := range strings.Split(text, "\n") {
		if !utf8.ValidString(line) || strings.ContainsRune(line, 0) {
			return nil, LineError(name, i+1, "", errors.New("the text is not UTF-8, or UTF-16 with a byte order mark; save the file as UTF-8"))
		}
	}
	if rawjson.DeeperThan(stringOrComment.ReplaceAllString(text, ""), maxDepth) {
		return nil, fmt.Errorf("%s: the JSON is nested deeper than %d levels", name, maxDepth)
	}
	builder := treeBuilder{text: []byte(text), line: 1}
	value, err := hujson.Parse(builder.text)
	if err != nil {
		return nil, syntaxError(name, err)
	}
	return builder.node(&value, ""), nil
}

// LineError returns a [couchflow.FieldError] that prints as "file:line: field: cause".
// A line of 0 and an empty field are left out.
func LineError(file string, line int, field string, cause error) error {
	if line > 0 {
		file = fmt.Sprintf("%s:%d", file, line)
	}
	withoutLine := &couchflow.FieldError{Field: field, Err: cause}
	return errs.WithMessage(&couchflow.FieldError{Field: field, Line: line, Err: cause}, file+": "+withoutLine.Error())
}

// syntaxError rewords an error of hujson, which has no error types and gives the position
// only as text. The tests fail if that text changes.
func syntaxError(name string, err error) error {
	var line, column int
	_, _ = fmt.Sscanf(err.Error(), "hujson: line %d, column %d", &line, &column)
	cause := cmp.Or(errors.Unwrap(err), err)
	if strings.HasPrefix(cause.Error(), "invalid literal") { // The message quotes the literal, which may be a password.
		cause = errors.New("a value is malformed, or text lacks its double quotes")
	}
	message := fmt.Sprintf("%s:%d:%d: not valid JSON: %v", name, line, column, cause)
	return errs.WithMessage(&couchflow.FieldError{Line: line, Err: cause}, message)
}

// A treeBuilder turns the parser's values into nodes, counting lines as it goes.
type treeBuilder struct {
	text         []byte
	offset, line int
}

func (b *treeBuilder) lineOf(value *hujson.Value) int {
	b.line += bytes.Count(b.text[b.offset:value.StartOffset], []byte("\n"))
	b.offset = value.StartOffset
	return b.line
}

func (b *treeBuilder) node(value *hujson.Value, path string) *Node {
	n := &Node{Path: path, Line: b.lineOf(value), Kind: byte(value.Value.Kind())}
	switch content := value.Value.(type) {
	case hujson.Literal:
		n.Text = content.String()
	case *hujson.Array:
		for i := range content.Elements {
			n.Children = append(n.Children, b.node(&content.Elements[i], fmt.Sprintf("%s[%d]", path, i)))
		}
	case *hujson.Object:
		for i := range content.Members {
			key := b.node(&content.Members[i].Name, path)
			member := b.node(&content.Members[i].Value, n.memberPath(key.Text))
			member.Name = key.Text
			member.Line = key.Line
			n.Children = append(n.Children, member)
		}
	}
	return n
}
