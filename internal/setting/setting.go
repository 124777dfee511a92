// Package setting lets a message name a setting as its reader knows it: by its Go
// name in a program, and by its key in a job that comes from config.
//
// A driver calls [Name] where it builds a message at run time. The key for each such
// Go name is chosen in jobs/internal/config/keynames.go.
package setting

import "context"

type (
	keysKey struct{}
	partKey struct{}
)

// WithKeys returns a context in which [Name] gives config keys. The map is by Go name.
// For a part that is called [Within] a field, it is by "Field.GoName".
func WithKeys(ctx context.Context, keys map[string]string) context.Context {
	return context.WithValue(ctx, keysKey{}, keys)
}

// Within returns a context for calling the part that is held in the given Go field.
// It tells apart two parts of a job that have the same settings, such as two buckets.
func Within(ctx context.Context, field string) context.Context {
	return context.WithValue(ctx, partKey{}, field)
}

// Name returns the config key of the setting with the given Go name. It prefers the
// key of the part that [Within] has named. Without a key, it returns the Go name.
func Name(ctx context.Context, goName string) string {
	keys, _ := ctx.Value(keysKey{}).(map[string]string)
	if field, ok := ctx.Value(partKey{}).(string); ok {
		if key := keys[field+"."+goName]; key != "" {
			return key
		}
	}
	if key := keys[goName]; key != "" {
		return key
	}
	return goName
}
