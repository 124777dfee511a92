package main

import (
	"bytes"
	"context"
	_ "embed" // For the requests.
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// requests make the jobs, as the dashboard's own forms would.
//
//go:embed requests.json
var requests string

const (
	keptOrders      = 5000
	keptInspections = 400
	visitBacklog    = 40_000
)

// samples are a server with three databases, and a slow web service.
type samples struct {
	server  *couchtest.Server
	service *httptest.Server
	file    *bytes.Reader
}

func newSamples() *samples {
	service := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		time.Sleep(30*time.Millisecond + rand.N(60*time.Millisecond))
	}))
	return &samples{couchtest.NewServer(couchtest.Config{}), service, bytes.NewReader(make([]byte, 2<<20))}
}

func (s *samples) close() {
	s.server.Close()
	s.service.Close()
}

func (s *samples) setUp(ctx context.Context, api http.Handler) (err error) {
	for i := 0; i < visitBacklog && err == nil; i++ {
		_, err = s.server.DB("visits").Put(fmt.Sprint("visit:", i), fmt.Sprintf(`{"type":"visit","clinic":%d,"minutes":%d}`, i%40, 5+i%50))
	}
	for i, total := range []string{`"n/a"`, `"12,50"`, `{"amount":80}`} {
		_, putErr := s.server.DB("orders").Put(fmt.Sprint("order:", keptOrders+i), `{"type":"order","city":"Bergen","total":`+total+`}`)
		err = errors.Join(err, putErr)
	}
	var calls []struct {
		Request string
		Body    json.RawMessage
	}
	filled := strings.NewReplacer("SERVER", s.server.URL(), "SERVICE", s.service.URL).Replace(requests)
	if err = errors.Join(err, s.putOrder(), s.putInspection(), json.Unmarshal([]byte(filled), &calls)); err != nil {
		return err
	}
	for _, c := range calls {
		if err := call(ctx, api, c.Request, c.Body); err != nil {
			return err
		}
	}
	return nil
}

// call waits while the manager is starting.
func call(ctx context.Context, api http.Handler, request string, body []byte) error {
	method, path, _ := strings.Cut(request, " ")
	for tick := time.Tick(10 * time.Millisecond); ctx.Err() == nil; <-tick {
		r, reply := httptest.NewRequestWithContext(ctx, method, "http://localhost/api/"+path, bytes.NewReader(body)), httptest.NewRecorder()
		r.RemoteAddr = "127.0.0.1:0"
		if api.ServeHTTP(reply, r); reply.Code < http.StatusBadRequest {
			break
		} else if reply.Code != http.StatusServiceUnavailable {
			return fmt.Errorf("%s: %s", request, reply.Body)
		}
	}
	return nil
}

// keepWriting does so in waves, until ctx ends.
func (s *samples) keepWriting(ctx context.Context) (err error) {
	for step, tick := 0.0, time.Tick(100*time.Millisecond); ctx.Err() == nil && err == nil; step++ {
		<-tick
		for range int(9 + 4*math.Sin(step/90) + 2*math.Sin(step/23)) {
			err = errors.Join(err, s.putOrder())
		}
		if rand.N(3) == 0 {
			err = errors.Join(err, s.putInspection())
		}
	}
	return err
}

func (s *samples) putOrder() error {
	city, item := []string{"Oslo", "Lagos", "Lima", "Pune"}[rand.N(4)], []string{"kettle", "lamp", "rug"}[rand.N(3)]
	_, err := s.server.DB("orders").Put(fmt.Sprint("order:", rand.N(keptOrders)),
		fmt.Sprintf(`{"type":"order","city":%q,"total":%d.95,"items":[{"sku":%q,"quantity":%d}]}`, city, rand.N(200), item, 1+rand.N(4)))
	return err
}

func (s *samples) putInspection() error {
	db, id := s.server.DB("inspections"), fmt.Sprint("inspection:", rand.N(keptInspections))
	name, kind, size := "photo.jpg", "image/jpeg", 20_000+rand.Int64N(200_000)
	if rand.N(6) == 0 {
		name, kind, size = "report.pdf", "application/pdf", 1+rand.Int64N(s.file.Size())
	}
	if _, err := db.Put(id, fmt.Sprintf(`{"type":"inspection","site":%d}`, rand.N(90))); err != nil {
		return err
	}
	_, err := db.Attach(id, name, kind, s.file, size)
	return err
}
