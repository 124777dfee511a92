package expr

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

var (
	nameToken   = regexp.MustCompile(`^[A-Za-z_]\w*`)
	callStart   = regexp.MustCompile(`^[A-Za-z_]\w*\s*\(`)
	indexToken  = regexp.MustCompile(`^\[\s*-?\d{1,9}\s*\]`)
	pathToken   = regexp.MustCompile(`^\$(?:[.\[](?:'(?:[^'\\]|\\.)*'|[^,()])*|\s*[,)])`)
	quotedToken = regexp.MustCompile(`^(?s)(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')`)
	bareToken   = regexp.MustCompile(`^[^,()"']*`)
	// unescaper leaves other escapes as they are, for regular expressions.
	unescaper = strings.NewReplacer(`\\`, `\`, `\"`, `"`, `\'`, `'`, `\n`, "\n", `\r`, "\r", `\t`, "\t")
)

// A parser reads a chain of transforms. Its methods return a syntax error, after which
// the parser cannot go on. They collect other errors in errs.
type parser struct {
	// rest is the text that has not been read.
	rest       string
	depth      int
	transforms Transforms
	errs       []error
}

func (p *parser) errorf(format string, args ...any) {
	p.errs = append(p.errs, fmt.Errorf(format, args...))
}

// path parses a path. After an error it returns an empty path, so that parsing can go on.
func (p *parser) path(text string) *Path {
	path, err := parsePath(text, p.depth)
	if err != nil {
		p.errs = append(p.errs, err)
		return &Path{}
	}
	return path
}

// take reads a token, or returns "" if the token does not come next.
func (p *parser) take(token *regexp.Regexp) string {
	p.rest = strings.TrimSpace(p.rest)
	text := token.FindString(p.rest)
	p.rest = p.rest[len(text):]
	return text
}

func (p *parser) skip(mark string) (found bool) {
	p.rest, found = strings.CutPrefix(strings.TrimSpace(p.rest), mark)
	return found
}

func (p *parser) expected(what string) error {
	if p.rest == "" {
		return fmt.Errorf("it ends where %s should be", what)
	}
	return fmt.Errorf("%s should be at %q", what, p.rest)
}

// chain reads calls that are joined by dots, and adds them to e.
func (p *parser) chain(e *Expr) error {
	for more := true; more; more = p.skip(".") {
		name := p.take(nameToken)
		if name == "" {
			return p.expected("a name")
		}
		args, err := p.arguments()
		if err != nil {
			return err
		}
		t := p.transforms[strings.ToLower(name)]
		if at := valuePosition(e, args); at > 0 && t != nil && t.canonical == "concat" {
			t = concatTransform(at)
			args = slices.Concat(args[at:at+1], args[:at], args[at+1:])
		}
		p.add(e, name, t, p.withoutValue(e, name, args))
		for index := p.take(indexToken); index != ""; index = p.take(indexToken) {
			p.add(e, index, elementTransform(), []*Expr{{literal: strings.Trim(index, "[] \t")}})
		}
	}
	return nil
}

// arguments reads what is in the brackets after a name, if there are any. An
// argument that is left empty is nil.
func (p *parser) arguments() ([]*Expr, error) {
	if !p.skip("(") || p.skip(")") {
		return nil, nil
	}
	var args []*Expr
	for {
		arg, err := p.argument()
		args = append(args, arg)
		if err != nil || p.skip(")") {
			return args, err
		}
		if !p.skip(",") {
			return nil, p.expected("a comma or a closing bracket")
		}
	}
}

func (p *parser) argument() (*Expr, error) {
	if quoted := p.take(quotedToken); quoted != "" {
		text := unescaper.Replace(quoted[1 : len(quoted)-1])
		return &Expr{literal: rawjson.Quote(text)}, nil
	}
	if callStart.MatchString(p.rest) {
		e := &Expr{}
		return e, p.chain(e)
	}
	if text := strings.TrimRight(pathToken.FindString(p.rest), ",) \t"); text != "" {
		p.rest = p.rest[len(text):]
		return &Expr{path: p.path(text)}, nil
	}
	switch word := strings.TrimSpace(p.take(bareToken)); {
	case word == "":
		return nil, nil
	case word == "true" || word == "false" || word == "null" || rawjson.IsNumber(word):
		return &Expr{literal: word}, nil
	case word[0] == '$':
		return nil, fmt.Errorf("%s is neither a path such as $.name nor in quotes", word)
	default:
		return &Expr{literal: rawjson.Quote(word)}, nil
	}
}

// valuePosition returns the position of the first argument that is not a literal, if that
// argument stands for the value. Otherwise it returns -1.
func valuePosition(e *Expr, args []*Expr) int {
	at := slices.IndexFunc(args, func(arg *Expr) bool { return arg == nil || !arg.isLiteral() })
	if at < 0 || args[at] == nil || e.path != nil && args[at].path.text != e.path.text {
		return -1
	}
	return at
}

// withoutValue drops a first argument that stands for the value, and makes that argument
// the start of e if e has no path. A literal first argument is a parameter, and stays.
func (p *parser) withoutValue(e *Expr, name string, args []*Expr) []*Expr {
	if len(args) > 0 && args[0] != nil && args[0].path != nil {
		switch value := args[0]; {
		case e.path == nil || e.IsPlain() && value.path.text == e.path.text:
			*e = *value
		case (value.path.text != e.path.text || !value.IsPlain()) && value.path.text != "" && e.path.text != "":
			p.errorf("the first argument of %s is the value, so leave it empty or repeat %s", name, e.path.text)
		}
		return args[1:]
	}
	if e.path == nil {
		e.path = &Path{}
		p.errorf("there is no path; give one, such as $.name")
	}
	if len(args) > 0 && args[0] == nil {
		return args[1:]
	}
	return args
}

func (p *parser) add(e *Expr, name string, t *transform, args []*Expr) {
	if t == nil {
		p.errorf("the transform %q is unknown", name)
		return
	}
	apply, err := t.bind(args)
	if err != nil {
		p.errorf("%s: %w", name, err)
		return
	}
	e.calls = append(e.calls, call{name: name, transform: t, args: args, apply: apply})
}

// bind checks the arguments of a call, and returns the function that carries it out.
func (t *transform) bind(args []*Expr) (applier, error) {
	switch {
	case slices.Contains(args, nil):
		return nil, errors.New(`an argument is empty; write "" for empty text`)
	case len(args) < t.minArgs || len(args) > t.maxArgs:
		return nil, fmt.Errorf("it is written %s(%s), and was given %d after the value", t.canonical, t.usage, len(args))
	}
	var given params
	for _, arg := range args {
		if !arg.isLiteral() && !t.computedArgs {
			return nil, errors.New("its arguments must be literals, and not paths")
		}
		given.isLiteral = append(given.isLiteral, arg.isLiteral())
		text, _ := rawjson.Text(arg.literal) // The parser has quoted the literal, so it is valid.
		given.texts = append(given.texts, text)
	}
	apply := t.build(&given)
	return apply, given.err
}

// params are the arguments of a call, after the value. Its methods read an argument by
// position, and set err if the argument is invalid.
type params struct {
	texts []string
	// isLiteral is false for an argument that is computed for each value.
	isLiteral []bool
	err       error
}

func (p *params) text(i int, fallback string) string {
	if i < len(p.texts) {
		return p.texts[i]
	}
	return fallback
}

func (p *params) integer(i, fallback, least, most int) int {
	n, err := strconv.Atoi(p.text(i, strconv.Itoa(fallback)))
	if err != nil || n < least || n > most {
		p.err = fmt.Errorf("%q must be a whole number from %d to %d", p.text(i, ""), least, most)
	}
	return n
}

func (p *params) pattern(i int) (re *regexp.Regexp) {
	re, p.err = regexp.Compile(p.text(i, ""))
	return re
}
