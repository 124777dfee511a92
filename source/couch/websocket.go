package couch

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"github.com/coder/websocket"
)

// overWebSocket returns an exchange that turns a request for the feed into a
// WebSocket, and its messages back into a body, each ended by a newline. The
// server ignores the query, and takes its options from the first message.
func (c *client) overWebSocket(options map[string]any) func(*http.Request) (*http.Response, error) {
	return func(req *http.Request) (*http.Response, error) {
		ctx := req.Context()
		conn, resp, err := websocket.Dial(ctx, req.URL.String(), &websocket.DialOptions{HTTPClient: c.http, HTTPHeader: req.Header})
		if err != nil {
			if resp != nil && resp.StatusCode >= 300 {
				return resp, nil
			}
			return nil, err
		}
		conn.SetReadLimit(-1) // The window limits each row.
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

type messageStream struct {
	ctx     context.Context
	conn    *websocket.Conn
	message io.Reader // nil between messages
	ended   bool      // the message is over, and its newline is due
}

func (m *messageStream) Read(p []byte) (n int, err error) {
	if m.message == nil {
		if _, m.message, err = m.conn.Reader(m.ctx); websocket.CloseStatus(err) == websocket.StatusNormalClosure {
			return 0, io.EOF
		} else if err != nil {
			return 0, notEOF(err)
		}
	}
	if !m.ended {
		n, err = m.message.Read(p)
		if m.ended = err == io.EOF; !m.ended { //nolint:errorlint // A wrapped EOF is a cut connection.
			return n, notEOF(err)
		}
	}
	if n < len(p) {
		p[n], m.message, m.ended = '\n', nil, false
		n++
	}
	return n, nil
}

func (m *messageStream) Close() error { return m.conn.CloseNow() }

// notEOF keeps a cut connection from passing for the end of the feed.
func notEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
