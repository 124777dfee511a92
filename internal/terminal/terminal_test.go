package terminal

import (
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/rivo/uniseg"
	"github.com/stretchr/testify/require"
)

// hostile sets the title, returns to the line's start, starts a control sequence with one
// character, and reverses the text's direction.
const hostile = "\x1b]0;x\a\r\u009b\u202e"

const hostileEscaped = `\u001b]0;x\u0007\u000d\u009b\u202e`

func TestEveryWayToPrintEscapes(t *testing.T) {
	for name, show := range map[string]func(*Writer){
		"Write":    func(w *Writer) { _, _ = io.WriteString(w, hostile) },
		"argument": func(w *Writer) { w.Printf("%v", errors.New(hostile)) },
		"format":   func(w *Writer) { w.Printf(hostile+"%s", "") },
		"style":    func(w *Writer) { w.Printf("%s", Red(hostile)) },
		"table":    func(w *Writer) { w.Table(hostile).Flush() },
	} {
		var out strings.Builder
		show(New(nil, &out, io.Discard).Stdout)
		require.Equal(t, hostileEscaped, strings.TrimSpace(out.String()), name)
	}
}

func FuzzWriter(f *testing.F) {
	f.Add("né 日本 😀\U000e0001"+hostile, 2)
	f.Add("\xc2\x9b\xff\xe2\x80", 1)
	f.Fuzz(func(t *testing.T, text string, split int) {
		if split < 0 || split > len(text) {
			t.Skip()
		}
		var out strings.Builder
		w := New(nil, &out, io.Discard).Stdout
		_, _ = io.WriteString(w, text[:split])
		_, _ = io.WriteString(w, text[split:]+"\n")
		require.Equal(t, Escape(text+"\n"), out.String(), "where a write ends must not matter")
		require.False(t, strings.ContainsAny(out.String(), "\x1b\a\r\u009b\u202e"))

		if utf8.ValidString(text) {
			encoded, _ := json.Marshal(text)
			var decoded string
			require.NoError(t, json.Unmarshal([]byte(Escape(string(encoded))), &decoded))
			require.Equal(t, text, decoded, "JSON keeps its meaning")
		}
	})
}

func TestTableAlignsWideCharactersAndKeepsRowsOnOneLine(t *testing.T) {
	var out strings.Builder
	table := New(nil, &out, io.Discard).Stdout.Table("ID", "COUNT")
	table.Row("日本", 1)
	table.Row(Red("a\nb\t"), "")
	table.Flush()
	table.Row("c", 3)
	table.Flush()
	require.Equal(t, "ID      COUNT\n日本    1\na\\nb\\t\nc       3\n", out.String())
}

func TestShorten(t *testing.T) {
	require.Equal(t, "orders", Shorten("orders", 6))
	require.Equal(t, "or...", Shorten("orders", 5))
	require.Equal(t, "日...", Shorten("日本語の本", 6))
	require.Equal(t, "..", Shorten("orders", 2))
}

func TestCount(t *testing.T) {
	for n, want := range map[int]string{0: "0", 999: "999", 1000: "1,000", -100: "-100", -1234567: "-1,234,567"} {
		require.Equal(t, want, Count(n))
	}
}

func TestBarFitsEveryWidth(t *testing.T) {
	p := Progress{Label: "orders", Done: 500, Total: 2000, Note: "3 dead letters"}
	require.Equal(t, "orders [=====               ] 25% 500 of 2,000, 10/s, 2m30s left, 3 dead letters", barLine(p, 10, 99))
	require.Equal(t, "orders: 7", barLine(Progress{Label: "orders", Done: 7}, 0, 99))
	p.Label = strings.Repeat("日本\n", 20)
	for _, done := range []int64{-1, 500, 9000} {
		p.Done = done
		for columns := range 200 {
			line := barLine(p, 10, columns)
			require.LessOrEqual(t, uniseg.StringWidth(line), columns, line)
			require.NotContains(t, line, "\n")
		}
	}
}

func TestBarPrintsPlainLinesWithTheRecentRateOffATerminal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		bar := New(nil, io.Discard, &log).Bar()
		for second := range int64(31) {
			bar.Update(Progress{Label: "orders", Done: 100 * min(second, 10), Total: 4000})
			<-time.After(time.Second)
		}
		bar.Clear()
		require.Equal(t, "orders: 25% 1,000 of 4,000, 100/s, 30s left\n"+
			"orders: 25% 1,000 of 4,000, 33/s, 1m30s left\n"+
			"orders: 25% 1,000 of 4,000\n", log.String())
	})
}

func TestNoPromptWithoutATerminal(t *testing.T) {
	_, err := New(strings.NewReader("y\n"), io.Discard, io.Discard).Confirm(t.Context(), "Erase?")
	require.ErrorContains(t, err, "without a terminal")
}
