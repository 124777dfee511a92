package main

import (
	"bytes"
	"context"
	_ "embed" // For the requests.
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// requests are the API calls that create the jobs, as the dashboard's forms would.
//
//go:embed requests.json
var requests string

const (
	orderCount      = 5000
	inspectionCount = 400
	visitCount      = 40_000
)

// samples holds the embedded CouchDB server with its three databases, and a slow web service.
type samples struct {
	server  *couchtest.Server
	service *httptest.Server
	file    *bytes.Reader // the content of every attachment
}

func newSamples() *samples {
	answerSlowly := func(http.ResponseWriter, *http.Request) {
		time.Sleep(30*time.Millisecond + rand.N(60*time.Millisecond))
	}
	return &samples{
		server:  couchtest.NewServer(couchtest.Config{}),
		service: httptest.NewServer(http.HandlerFunc(answerSlowly)),
		file:    bytes.NewReader(make([]byte, 2<<20)),
	}
}

func (s *samples) close() {
	s.server.Close()
	s.service.Close()
}

// fillDatabases writes a backlog of visits, three invalid orders, a valid order and an inspection.
func (s *samples) fillDatabases() error {
	for i := range visitCount {
		visit := fmt.Sprintf(`{"type":"visit","clinic":%d,"minutes":%d}`, i%40, 5+i%50)
		if _, err := s.server.DB("visits").Put(fmt.Sprint("visit:", i), visit); err != nil {
			return err
		}
	}
	for i, invalidTotal := range []string{`"n/a"`, `"12,50"`, `{"amount":80}`} {
		order := `{"type":"order","city":"Bergen","total":` + invalidTotal + `}`
		if _, err := s.server.DB("orders").Put(fmt.Sprint("order:", orderCount+i), order); err != nil {
			return err
		}
	}
	if err := s.putOrder(); err != nil {
		return err
	}
	return s.putInspection()
}

func (s *samples) createJobs(ctx context.Context, api http.Handler) error {
	var calls []struct {
		Request string
		Body    json.RawMessage
	}
	addresses := strings.NewReplacer("SERVER", s.server.URL(), "SERVICE", s.service.URL)
	if err := json.Unmarshal([]byte(addresses.Replace(requests)), &calls); err != nil {
		return err
	}
	for _, c := range calls {
		if err := callAPI(ctx, api, c.Request, c.Body); err != nil {
			return err
		}
	}
	return nil
}

// callAPI sends a request such as "POST jobs". It retries while the manager is starting.
func callAPI(ctx context.Context, api http.Handler, request string, body []byte) error {
	method, path, _ := strings.Cut(request, " ")
	for ctx.Err() == nil {
		r := httptest.NewRequestWithContext(ctx, method, "http://localhost/api/"+path, bytes.NewReader(body))
		r.RemoteAddr = "127.0.0.1:0"
		reply := httptest.NewRecorder()
		api.ServeHTTP(reply, r)
		if reply.Code < http.StatusBadRequest {
			return nil
		}
		if reply.Code != http.StatusServiceUnavailable {
			return fmt.Errorf("%s: %s", request, reply.Body)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return nil
}

// keepWriting writes orders and inspections until ctx ends. The rate rises and
// falls, so that the charts have something to show.
func (s *samples) keepWriting(ctx context.Context) error {
	tick := time.Tick(100 * time.Millisecond)
	for step := 0.0; ctx.Err() == nil; step++ {
		<-tick
		orders := int(9 + 4*math.Sin(step/90) + 2*math.Sin(step/23))
		for range orders {
			if err := s.putOrder(); err != nil {
				return err
			}
		}
		if rand.N(3) == 0 {
			if err := s.putInspection(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *samples) putOrder() error {
	id := fmt.Sprint("order:", rand.N(orderCount))
	order := fmt.Sprintf(`{"type":"order","city":%q,"total":%d.95,"items":[{"sku":%q,"quantity":%d}]}`,
		oneOf("Oslo", "Lagos", "Lima", "Pune"), rand.N(200), oneOf("kettle", "lamp", "rug"), 1+rand.N(4))
	_, err := s.server.DB("orders").Put(id, order)
	return err
}

func oneOf(choices ...string) string { return choices[rand.N(len(choices))] }

func (s *samples) putInspection() error {
	db := s.server.DB("inspections")
	id := fmt.Sprint("inspection:", rand.N(inspectionCount))
	_, err := db.Put(id, fmt.Sprintf(`{"type":"inspection","site":%d}`, rand.N(90)))
	if err != nil {
		return err
	}
	if rand.N(6) == 0 {
		_, err = db.Attach(id, "report.pdf", "application/pdf", s.file, 1+rand.Int64N(s.file.Size()))
	} else {
		_, err = db.Attach(id, "photo.jpg", "image/jpeg", s.file, 20_000+rand.Int64N(200_000))
	}
	return err
}
