// Package setting lets a message name a setting as its reader knows it: by its Go
// name in a program, and by its key in a job that comes from config.
package setting

import "context"

type keysKey struct{}

// WithKeys returns a context in which [Name] gives config keys. The map is by Go name.
func WithKeys(ctx context.Context, keys map[string]string) context.Context {
	return context.WithValue(ctx, keysKey{}, keys)
}

// Name returns the config key of the setting with the given Go name. Without a key,
// it returns the Go name.
func Name(ctx context.Context, goName string) string {
	keys, _ := ctx.Value(keysKey{}).(map[string]string)
	if key := keys[goName]; key != "" {
		return key
	}
	return goName
}
