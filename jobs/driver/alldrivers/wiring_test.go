package alldrivers_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
	"github.com/couchflow/couchflow/jobs/internal/config"
)

// foreignTypes are the structs of other modules that hold some of our settings, or lead to them.
var foreignTypes = []string{"http.Client", "http.Transport", "tls.Config", "pgxpool.Pool", "pgxpool.Config"}

// fieldValues has each field of our structs that a value leads to, as "couch.Config.Since=now".
type fieldValues map[string]bool

func (s fieldValues) walk(v reflect.Value, seen map[uintptr]bool) {
	switch v.Kind() {
	case reflect.Pointer:
		if !v.IsNil() && !seen[v.Pointer()] {
			seen[v.Pointer()] = true
			s.walk(v.Elem(), seen)
		}
	case reflect.Interface:
		s.walk(v.Elem(), seen)
	case reflect.Slice:
		for i := range v.Len() {
			s.walk(v.Index(i), seen)
		}
	case reflect.Struct:
		for field, value := range v.Fields() {
			if name := v.Type().String(); strings.Contains(v.Type().PkgPath(), "couchflow") || slices.Contains(foreignTypes, name) {
				s[name+"."+field.Name+"="+show(value)] = true
				s.walk(value, seen)
			}
		}
	case reflect.Map:
		for key, value := range v.Seq2() {
			if value.Type().Name() == "Policy" {
				s[fmt.Sprint("policy.", key, "=", value)] = true
			}
		}
	}
}

func show(v reflect.Value) string {
	switch kind := v.Kind(); {
	case v.Type().Name() == "Duration":
		return fmt.Sprint(float64(v.Int())/1e9, "s")
	case kind == reflect.Pointer || kind == reflect.Interface || kind == reflect.Func || kind == reflect.Slice && v.Type().Elem().Kind() == reflect.Struct:
		return map[bool]string{true: "none", false: "set"}[v.IsNil()]
	case kind == reflect.Struct || kind == reflect.Map && v.Type().Elem().Kind() == reflect.Pointer:
		return ""
	}
	return fmt.Sprint(v)
}

func writeCertificate(t *testing.T, dir string) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	certificate, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "cert.pem"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "key.pem"), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
}

// Each option has tests of its own, in its package. Here, each file in testdata gives keys
// values, and its comments say where those must arrive: after a type, the fields.
func TestEachKeyReachesItsOption(t *testing.T) {
	t.Setenv("ATTACHMENTS_ADMIN_USERNAME", "named-by-env")
	t.Setenv("ATTACHMENTS_ADMIN_PASSWORD", "from-env")
	t.Setenv("AZURE_STORAGE_ACCOUNT", "fromenv")
	loader, err := config.NewLoader(alldrivers.New(io.Discard))
	require.NoError(t, err)
	paths, _ := filepath.Glob("testdata/*.jsonc")
	require.NotEmpty(t, paths)
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			text, err := os.ReadFile(path)
			require.NoError(t, err)
			dir := t.TempDir()
			writeCertificate(t, dir)
			file, err := loader.File(filepath.Join(dir, "config.json"), text)
			require.NoError(t, err)
			assert.Empty(t, file.Warnings)
			parts, err := file.Jobs[0].Open(&driver.Resources{})
			require.NoError(t, err)
			defer func() { require.NoError(t, parts.Close()) }()
			pipeline, err := couchflow.New("job", append(parts.Options, couchflow.WithDLQ(dlq.NewMemory()))...)
			require.NoError(t, err)
			got := fieldValues{}
			got.walk(reflect.ValueOf(pipeline), map[uintptr]bool{})

			checked := 0
			for line := range strings.Lines(strings.ReplaceAll(string(text), "DIR", dir)) {
				if wants, ok := strings.CutPrefix(strings.TrimSpace(line), "// "); ok {
					owner, fields, _ := strings.Cut(wants, ": ")
					for field := range strings.SplitSeq(fields, ", ") {
						checked++
						if !got[owner+"."+field] {
							t.Errorf("want %s.%s, got %v", owner, field, got.like(owner+"."+field))
						}
					}
				}
			}
			require.Positive(t, checked)
		})
	}
}

func (s fieldValues) like(setting string) (values []string) {
	name, _, _ := strings.Cut(setting, "=")
	for other := range s {
		if value, ok := strings.CutPrefix(other, name+"="); ok {
			values = append(values, value)
		}
	}
	return values
}
