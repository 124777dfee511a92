package couch

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"
)

const sampleResponse = `{"results":[
{"seq":null,"id":"a\"}","changes":[{"rev":"1-a"}],"doc":{"_id":"a\"}","_rev":"1-a","s":"\\","t":"]},{\"id\":","n":[[{}],1e2]}},

 { "doc" : {"_rev":"2-b"} , "deleted" : true , "id" : "\u00e9" , "seq" : 17 } ,
{"seq":"18-g1","id":"c","changes":[{"rev":"3-c"}],"deleted":false}
],
"last_seq":"18-g1","pending":4}
`

type scannedRow struct {
	ID, Seq, Doc string
	Deleted      bool
}

func readAll(r io.Reader, bufferSize int) ([]scannedRow, *trailer, error) {
	return drain(newResponse(io.NopCloser(r), bufferSize, bufferSize))
}

func readStream(r io.Reader, bufferSize int) ([]scannedRow, *trailer, error) {
	stream := newResponse(io.NopCloser(r), bufferSize, bufferSize)
	stream.isStream = true
	stream.waitTimeout = time.Hour
	return drain(stream)
}

func drain(response *response) (rows []scannedRow, end *trailer, err error) {
	for end == nil && err == nil {
		end, err = response.read(func(r *row) error {
			rows = append(rows, scannedRow{r.id, string(sequenceOf(r.seq)), r.doc, r.deleted})
			return nil
		})
	}
	return rows, end, err
}

func TestResponseSplitAtEveryByteGivesTheSameRows(t *testing.T) {
	want := []scannedRow{
		{`a"}`, "", `{"_id":"a\"}","_rev":"1-a","s":"\\","t":"]},{\"id\":","n":[[{}],1e2]}`, false},
		{"é", "17", `{"_rev":"2-b"}`, true},
		{"c", "18-g1", "", false},
	}
	for size := 1; size <= len(sampleResponse)+1; size++ {
		rows, end, err := readAll(iotest.OneByteReader(strings.NewReader(sampleResponse)), size)
		require.NoError(t, err, "buffer of %d", size)
		require.Equal(t, want, rows, "buffer of %d", size)
		require.Equal(t, &trailer{LastSeq: "18-g1", Pending: new(int64(4))}, end)
	}
}

func TestResponseCutAtEveryByteIsAnError(t *testing.T) {
	for cut := range len(strings.TrimSpace(sampleResponse)) {
		_, end, err := readAll(strings.NewReader(sampleResponse[:cut]), 64)
		require.Error(t, err, "cut at %d", cut)
		require.Nil(t, end)
	}
}

func TestMalformedResponses(t *testing.T) {
	for _, rows := range []string{`{},{"id":"a"}`, `7`, `{"id" "a"}`, `{"id":"a" "seq":1}`, `{"id":"a",},{"id":"b"}`, `{"id":,"seq":1}`, `{"id":?"a"}`} {
		_, _, err := readAll(strings.NewReader(`{"results":[`+rows+`],"last_seq":1}`), 1024)
		require.ErrorIs(t, err, errMalformedRow, rows)
	}
}

// FuzzResults holds the scanner to encoding/json wherever that accepts the input.
func FuzzResults(f *testing.F) {
	f.Add([]byte(`{"seq":1,"id":"a","doc":{"a":"\\\""}}`), uint8(7))
	f.Add([]byte(`{"id":"a","deleted":true},{"id":"b","doc":null}`), uint8(200))
	f.Fuzz(func(t *testing.T, rowsText []byte, bufferSize uint8) {
		body := bytes.Join([][]byte{[]byte(`{"results":[`), rowsText, []byte(`],"last_seq":1}`)}, nil)
		rows, _, err := readAll(bytes.NewReader(body), int(bufferSize)+1)

		var want []map[string]json.RawMessage
		if json.Unmarshal([]byte("["+string(rowsText)+"]"), &want) != nil {
			return
		}
		for _, members := range want {
			if len(members) == 0 {
				return
			}
		}
		require.NoError(t, err)
		require.Len(t, rows, len(want))
		for i, members := range want {
			if doc := members["doc"]; len(doc) > 0 && doc[0] == '{' {
				require.Equal(t, string(doc), rows[i].Doc)
			}
		}
	})
}

// streams frames two rows as a continuous feed, as events and as WebSocket messages.
var streams = []string{
	"\n%s\n\n%s\n{\"last_seq\":\"9\",\"pending\":0}\n",
	": hello\nretry: 5\ndata: %s\nid: \"{\"\n\nevent: heartbeat\ndata: \n\ndata:%s\r\n\r\n",
	"[%s,%s]\n[]\n\n",
}

func TestStreamSplitAtEveryByteGivesTheSameRows(t *testing.T) {
	for _, framing := range streams {
		text := fmt.Sprintf(framing, `{"seq":1,"id":"data: [","doc":{"last_seq":"\n"}}`, `{"seq":"2:1","id":"b"}`)
		for size := 1; size <= len(text); size++ {
			rows, end, err := readStream(iotest.OneByteReader(strings.NewReader(text)), size)
			require.NoError(t, err, "%q in a buffer of %d", text, size)
			require.Equal(t, []scannedRow{{"data: [", "1", `{"last_seq":"\n"}`, false}, {"b", "2:1", "", false}}, rows)
			require.Equal(t, framing == streams[0], end.LastSeq == "9")
		}
		cut, _, _ := strings.Cut(text, `"b"`)
		_, _, err := readStream(strings.NewReader(cut), 1024)
		require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	}
}

// FuzzStream requires a row that encoding/json accepts to survive each framing,
// and any other text to be no worse than an error.
func FuzzStream(f *testing.F) {
	f.Add(`{"id":"a","doc":{"a":[1]}}`, uint8(3))
	f.Add("data: id: \n]", uint8(0))
	f.Fuzz(func(t *testing.T, text string, bufferSize uint8) {
		var members map[string]json.RawMessage
		isRow := json.Unmarshal([]byte(text), &members) == nil && len(members) > 0 && members["last_seq"] == nil
		for _, framing := range streams {
			rows, _, err := readStream(strings.NewReader(fmt.Sprintf(framing, text, text)), int(bufferSize)+1)
			if isRow {
				require.NoError(t, err)
				require.Len(t, rows, 2)
			}
		}
	})
}

// FuzzBodies covers what reads inside a body, a multipart reply or a position.
func FuzzBodies(f *testing.F) {
	f.Add(`{"_id":"a","_rev":"1-a","_attachments":{"x":{"length":1}},"_deleted":true}`)
	f.Add("--b\r\nContent-Type: multipart/related; boundary=c\r\n\r\n--c\r\n\r\n{}\r\n--c--\r\n--b--")
	f.Add("active_only 7 3::9")
	decoder := &changeDecoder{dialect: edgeDialect}
	f.Fuzz(func(t *testing.T, text string) {
		if c, ok := decoder.fromBody(text); ok {
			require.Equal(t, text, string(c.Doc))
		}
		deep := checkDepth([]byte(strings.Repeat("[", maxDepth) + text))
		if json.Valid([]byte(text)) {
			require.Equal(t, strings.ContainsAny(strings.TrimSpace(text)[:1], "[{"), deep != nil)
		}
		_ = eachPart("multipart/mixed; boundary=b", strings.NewReader(text), func(doc string) bool {
			require.Contains(t, text, doc)
			return true
		})
		at := parsePosition(text)
		require.Equal(t, at, parsePosition(at.String()))
		require.Empty(t, at.afterLoad().until)
	})
}
