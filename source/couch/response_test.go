package couch

import (
	"bytes"
	"encoding/json"
	"io"
	"strings"
	"testing"
	"testing/iotest"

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

func readAll(r io.Reader, bufferSize int) (rows []scannedRow, end *ending, err error) {
	response := newResponse(io.NopCloser(r), bufferSize, bufferSize)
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
		require.Equal(t, &ending{LastSeq: "18-g1", Pending: new(int64(4))}, end)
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
