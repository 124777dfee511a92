package testserver

import (
	"context"
	"os/exec"
	"path/filepath"
	"strings"
)

const nginxSettings = `daemon off;
master_process off;
pid nginx.pid;
events {}
http {
	access_log off;
	client_max_body_size 0;
	client_body_temp_path body;
	proxy_temp_path proxy;
	fastcgi_temp_path fastcgi;
	uwsgi_temp_path uwsgi;
	scgi_temp_path scgi;
	upstream backend { %s }
	server {
		listen 127.0.0.1:%s;
		location / { %s }
	}
}
`

// Nginx returns a proxy with the given directives in its only location. The directives
// refer to the upstream as http://backend. The upstream that is passed to [Start] is one or
// more host:port pairs, separated by spaces, which get requests in turn.
func Nginx(directives string) Kind {
	return Kind{
		Name: "nginx", installName: "nginx", install: fromDebian("nginx"),
		setUp: func(_ context.Context, s *Server) error {
			var servers strings.Builder
			for host := range strings.FieldsSeq(s.upstream) {
				servers.WriteString("server " + host + " max_fails=0; ")
			}
			return s.writeFile("nginx.conf", nginxSettings, servers.String(), s.port, directives)
		},
		command: func(s *Server) *exec.Cmd {
			return withDebianLibraries(s, exec.Command(filepath.Join(s.home, "usr/sbin/nginx"), "-p", s.dir, "-c", "nginx.conf", "-e", "stderr"))
		},
		ready: acceptsConnections,
	}
}
