package couch

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"github.com/coder/websocket"
)

// overWebSocket returns a round trip that turns a request for the feed into a
// WebSocket, and its messages back into a body, each ended by a newline. The
// server ignores the query, and takes its options from the first message.
func (c *client) overWebSocket(options map[string]any) func(*http.Request) (*http.Response, error) {
	return func(req *http.Request) (*http.Response, error) {
		ctx := req.Context()
		conn, resp, err := websocket.Dial(ctx, req.URL.String(), &websocket.DialOptions{HTTPClient: c.authenticated, HTTPHeader: req.Header})
		if err != nil {
			if resp != nil && resp.StatusCode >= 300 {
				return resp, nil
			}
			return nil, err
		}
		conn.SetReadLimit(-1) // The read buffer limits each row.
		message, err := json.Marshal(options)
		if err == nil {
			err = conn.Write(ctx, websocket.MessageText, message)
		}
		if err != nil {
			return nil, errors.Join(err, conn.CloseNow())
		}
		resp.Body = &messageStream{ctx: ctx, conn: conn}
		return resp, nil
	}
}

// A messageStream reads the messages of a WebSocket as one body.
type messageStream struct {
	ctx     context.Context
	conn    *websocket.Conn
	message io.Reader // nil between messages
	ended   bool      // the message is over, and its newline is due
}

func (m *messageStream) Read(p []byte) (n int, err error) {
	if m.message == nil {
		_, m.message, err = m.conn.Reader(m.ctx)
		if websocket.CloseStatus(err) == websocket.StatusNormalClosure {
			return 0, io.EOF
		}
		if err != nil {
			return 0, unexpectedIfEOF(err)
		}
	}
	if !m.ended {
		n, err = m.message.Read(p)
		if err != io.EOF { //nolint:errorlint // A wrapped EOF means that the connection broke.
			return n, unexpectedIfEOF(err)
		}
		m.ended = true
	}
	if n < len(p) {
		p[n] = '\n'
		n++
		m.message = nil
		m.ended = false
	}
	return n, nil
}

func (m *messageStream) Close() error { return m.conn.CloseNow() }

// unexpectedIfEOF turns io.EOF into io.ErrUnexpectedEOF, so that a broken connection is not
// taken for the end of the feed.
func unexpectedIfEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
