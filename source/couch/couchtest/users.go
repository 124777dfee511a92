package couchtest

import (
	"crypto/rand"
	"net/http"
	"slices"
	"strings"
)

// A user is an account of Sync Gateway. The maps give the sequence at which a channel was
// granted or lost.
type user struct {
	password      string
	seq           int
	granted, lost map[channel]int
}

type channel struct{ collection, name string }

// SetUser creates or changes a user of Sync Gateway, and sets the channels that
// the user may read in this keyspace. A document is in the channels that its field
// "channels" names; in a named collection it is in that collection's channel.
func (db *DB) SetUser(name, password string, channels ...string) {
	db.setUser(name, password, map[string][]string{db.collection: channels})
}

func (d *database) setUser(name, password string, byCollection map[string][]string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	u := d.users[name]
	if u == nil {
		u = &user{granted: map[channel]int{}, lost: map[channel]int{}}
		d.users[name] = u
	}
	u.seq = d.nextSeq()
	if password != "" {
		u.password = password
	}
	for collection, names := range byCollection {
		for ch := range u.granted {
			if ch.collection == collection && !slices.Contains(names, ch.name) {
				delete(u.granted, ch)
				u.lost[ch] = u.seq
			}
		}
		for _, name := range names {
			if ch := (channel{collection, name}); u.granted[ch] == 0 {
				delete(u.lost, ch)
				u.granted[ch] = u.seq
			}
		}
	}
}

func servePutUser(c *call) error {
	type access struct {
		Channels []string `json:"admin_channels"`
	}
	var body struct {
		access
		Password    string
		Collections map[string]map[string]access `json:"collection_access"`
	}
	if err := c.decode(&body); err != nil {
		return err
	}
	byCollection := map[string][]string{"": body.Channels}
	for scope, collections := range body.Collections {
		for collection, access := range collections {
			byCollection[scope+"."+collection] = access.Channels
		}
	}
	c.database.setUser(c.PathValue("name"), body.Password, byCollection)
	return c.reply(http.StatusOK, object{})
}

func (s *Server) cookieName() string {
	if s.is(SyncGateway) {
		return "SyncGatewaySession"
	}
	return "AuthSession"
}

func (c *call) authenticate() error {
	s := c.server
	if c.admin {
		return nil
	}
	if name, password, given := c.BasicAuth(); given {
		return c.logIn(name, password)
	}
	known := s.cfg.Username == ""
	if cookie, err := c.Cookie(s.cookieName()); err == nil {
		c.user, known = s.userOf(cookie.Value)
	}
	if token, isBearer := strings.CutPrefix(c.Header.Get("Authorization"), "Bearer "); isBearer && !known {
		c.user, known = s.userOf(token)
	}
	if !known {
		return unauthorized()
	}
	return nil
}

func (c *call) logIn(name, password string) error {
	if cfg := c.server.cfg; name == cfg.Username && password == cfg.Password {
		return nil
	}
	if d := c.database; d != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		if u := d.users[name]; u != nil && u.password == password {
			c.user = name
			return nil
		}
	}
	return unauthorized()
}

func serveLogin(c *call) error {
	var login struct{ Name, Password string }
	if err := c.decode(&login); err != nil {
		return err
	}
	if err := c.logIn(login.Name, login.Password); err != nil {
		return err
	}
	http.SetCookie(c.w, &http.Cookie{Name: c.server.cookieName(), Value: c.server.newLogin(c.user), Path: "/" + c.PathValue("db")})
	return c.reply(http.StatusOK, object{"ok": true})
}

// serveAccount names CouchDB's account, or nobody if the caller has not logged in.
func serveAccount(c *call) error {
	var name any
	if c.authenticate() == nil && c.server.cfg.Username != "" {
		name = c.server.cfg.Username
	}
	return c.reply(http.StatusOK, object{"ok": true, "userCtx": object{"name": name}})
}

// serveSession lists the user's channels. Like Sync Gateway, it knows only the channels of the
// default collection.
func serveSession(c *call) error {
	c.database.mu.Lock()
	defer c.database.mu.Unlock()
	channels := object{"!": 1}
	if u := c.database.users[c.user]; u != nil {
		for granted, seq := range u.granted {
			if granted.collection == "" {
				channels[granted.name] = seq
			}
		}
	}
	return c.reply(http.StatusOK, object{"ok": true, "userCtx": object{"name": c.user, "channels": channels}})
}

// NewToken returns a bearer token for the account that sees everything.
func (s *Server) NewToken() string { return s.newLogin("") }

// ExpireLogins makes every token and session cookie so far get a 401.
func (s *Server) ExpireLogins() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.logins)
}

func (s *Server) newLogin(user string) (secret string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	secret = rand.Text()
	s.logins[secret] = user
	return secret
}

func (s *Server) userOf(secret string) (user string, known bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	user, known = s.logins[secret]
	return user, known
}
